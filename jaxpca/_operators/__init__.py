"""Matrices, their moments, and the implicit operators that solvers see."""
