"""Attention and messages along the entries of a pattern."""

__all__: list[str] = []
