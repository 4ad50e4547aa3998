"""Swaps the layers of whole models."""

__all__: list[str] = []
