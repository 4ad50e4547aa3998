"""Fast PyTorch operators for packed sequences, sparse matrices and row-sparse gradients."""

import importlib
from types import ModuleType

from paddle_ops import distributed, nn, optim, sequence, sparse
from paddle_ops._core.build import describe_build
from paddle_ops.nn import models
from paddle_ops.nn.models import *  # noqa: F403
from paddle_ops.rows.selected_rows import SelectedRows
from paddle_ops.sequence import *  # noqa: F403
from paddle_ops.sparse import *  # noqa: F403
from paddle_ops.sparse import attention
from paddle_ops.sparse.attention import *  # noqa: F403

__all__ = ["SelectedRows", "describe_build", "distributed", "nn", "optim"]
__all__ += sequence.__all__
__all__ += sparse.__all__
__all__ += attention.__all__
__all__ += models.__all__


def __getattr__(name: str) -> ModuleType:
    if name == "geometric":  # It imports torch_geometric, which is optional and slow to load.
        return importlib.import_module("paddle_ops.geometric")
    raise AttributeError(f"module 'paddle_ops' has no attribute {name!r}")
