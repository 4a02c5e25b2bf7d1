"""The fit of an operator: its result, status, derivative and signs."""
