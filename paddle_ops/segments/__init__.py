"""Operators on segments, which sequences, sparse matrices and row gradients all share."""
