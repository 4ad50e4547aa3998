"""Drop-in optimizers and gradient clipping for dense and row-sparse gradients together."""

from paddle_ops.optim.adagrad import Adagrad
from paddle_ops.optim.adam import Adam, AdamW
from paddle_ops.optim.clip import clip_grad_norm_, clip_grad_value_
from paddle_ops.optim.in_backward import update_in_backward
from paddle_ops.optim.rmsprop import RMSprop
from paddle_ops.optim.sgd import SGD

__all__ = [
    "SGD",
    "Adagrad",
    "Adam",
    "AdamW",
    "RMSprop",
    "clip_grad_norm_",
    "clip_grad_value_",
    "update_in_backward",
]
