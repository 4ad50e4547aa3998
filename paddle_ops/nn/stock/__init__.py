"""What `to_stock` puts in the place of our layers: torch's operators alone, and few of those.

All of it exports to ONNX with dynamic sizes, which rules out `searchsorted`, `segment_reduce` and
any branch on a size.
"""
