"""Validation and conversion of the arguments of public functions."""
