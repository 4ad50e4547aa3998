"""Times paddle_ops beside the best stock routes. Run `python -m benchmarks --help`."""
