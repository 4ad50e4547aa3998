"""Row-sparse training across processes, on torch.distributed."""

from paddle_ops.distributed.reduce import all_reduce
from paddle_ops.distributed.sharding import shard_tables
from paddle_ops.distributed.table_sync import TableSync

__all__ = ["TableSync", "all_reduce", "shard_tables"]
