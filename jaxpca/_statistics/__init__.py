"""Sufficient statistics of sets of rows, for streams, layers and pooled fits."""
