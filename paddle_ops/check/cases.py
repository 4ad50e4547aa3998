"""The table of checks."""

from paddle_ops.check import graphs, matrices, sequences, tables

CASES = sequences.CASES + matrices.CASES + graphs.CASES + tables.CASES
