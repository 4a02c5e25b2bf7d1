"""Small array helpers that depend on no platform."""
