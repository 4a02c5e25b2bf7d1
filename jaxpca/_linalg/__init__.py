"""Numerical linear algebra that is independent of PCA."""
