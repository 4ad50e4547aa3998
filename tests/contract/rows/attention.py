"""Attention and messages along the entries of a pattern."""

ROWS = []
