"""`python -m paddle_ops` prints what was built and is in use."""

from paddle_ops import describe_build

print(describe_build())
