"""Models trained on paddle_ops. Run one from the repository root: `python -m examples.tagger`."""
