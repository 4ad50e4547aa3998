"""Sparse matrices and their products."""
