"""Functions that apply a fit, or one of its steps, to data."""
