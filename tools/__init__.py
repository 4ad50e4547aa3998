"""What maintainers run: see docs/development.md."""
