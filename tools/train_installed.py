"""Trains a small model with an installed paddle_ops. Pass the expected build: cpu or cuda."""

import sys
from pathlib import Path

import torch

import paddle_ops as po
from paddle_ops import _build_info

print(po.describe_build())
assert Path(po.__file__).is_relative_to(sys.prefix), f"imported {po.__file__}"
assert Path(po.__file__).with_name("py.typed").exists()
assert bool(_build_info.cuda_architectures) == (sys.argv[1] == "cuda")

torch.manual_seed(0)
ids, offsets = torch.randint(20, (64,)), torch.arange(0, 65, 4)
labels = torch.randint(2, (16,))
table = torch.nn.Embedding(20, 8, sparse=True)
window = po.nn.ContextProjection(8, 3, trainable_padding=True)
weight = torch.randn(2, 24) * (torch.rand(2, 24) < 0.5) / 4
head = po.nn.SparseLinear(po.SparseMatrix.from_dense(weight))
optimizer = po.optim.Adam(torch.nn.ModuleList([table, window, head]).parameters(), lr=0.05)

losses = []
for _ in range(50):
    x = window(po.add_position_encoding(table(ids), offsets), offsets)
    loss = torch.nn.functional.cross_entropy(head(po.sequence_pool(x, offsets)), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f}")
assert losses[-1] < losses[0] / 10
