"""The public functions that produce a fit."""
