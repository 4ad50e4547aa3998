"""The kernels of the segment loop. Without `indices`, entry e reads row e of the source.

`accumulate` is None for a fresh result. Indices are then checked on use, which saves a pass.
"""

from paddle_ops._core.library import declare_kernel

_GATHER = (
    "Tensor source, Tensor offsets, Tensor? indices, Tensor? order, Tensor? weights, int heads"
)
_MASK = "Tensor? winners, bool winners_by_segment"

segment_sum_out = declare_kernel(
    "segment_sum_out",
    f"Tensor(a!) out, {_GATHER}, {_MASK}, int pooling, float fill, bool? accumulate",
)
segment_max_out = declare_kernel(
    "segment_max_out",
    f"Tensor(a!) out, Tensor(b!) winners, {_GATHER}, bool minimum, float fill",
)
segment_dot_out = declare_kernel(
    "segment_dot_out",
    f"Tensor(a!) out, Tensor(b!)? sums, Tensor held, {_GATHER}, {_MASK}, bool? accumulate",
)
