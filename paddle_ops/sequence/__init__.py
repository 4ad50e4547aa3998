"""Operators on batches of sequences."""
