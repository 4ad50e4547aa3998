"""Layers. Those on sequences are called as `layer(x, offsets=None)`."""

from paddle_ops.nn import (
    collection,
    conv,
    embedding_bag,
    owners,
    sequence,
    sparse_linear,
    sparse_parameter,
)
from paddle_ops.nn.collection import *  # noqa: F403
from paddle_ops.nn.conv import *  # noqa: F403
from paddle_ops.nn.embedding_bag import *  # noqa: F403
from paddle_ops.nn.sequence import *  # noqa: F403
from paddle_ops.nn.sparse_linear import *  # noqa: F403
from paddle_ops.nn.sparse_parameter import *  # noqa: F403

__all__: list[str] = []
__all__ += collection.__all__
__all__ += conv.__all__
__all__ += embedding_bag.__all__
__all__ += sequence.__all__
__all__ += sparse_linear.__all__
__all__ += sparse_parameter.__all__

owners.watch()
