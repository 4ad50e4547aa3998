"""Sets a text model beside its twins in stock PyTorch: loss, gradients, step time and memory."""

from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from examples.corpus import Batch
from examples.measure import Call, median_seconds, peak_bytes
from examples.text_training import LEARNING_RATE, TextModel, Trainer

TOLERANCE = 1e-9
TIMED_BATCHES = 4


class StockModel(TextModel):
    """A twin: copies of a model's parameters under the same names, and no paddle_ops operator."""

    def optimizers(self) -> Sequence[torch.optim.Optimizer]:
        tables = set(self.embeddings.tables)
        dense = [parameter for parameter in self.parameters() if parameter not in tables]
        return [
            torch.optim.SparseAdam(self.embeddings.parameters(), LEARNING_RATE),
            torch.optim.Adam(dense, LEARNING_RATE, fused=True),
        ]


Twin = Callable[[Any], StockModel]


def _loss_and_gradients(model: TextModel, batch: Batch) -> dict[str, Tensor]:
    loss = model.backward(batch, model.layout(batch.offsets))
    gradients = {f"gradient of {name}": p.grad.to_dense() for name, p in model.named_parameters()}
    return {"loss": loss, **gradients}


def check_twin(model: TextModel, make_twin: Twin, batch: Batch) -> None:
    """Raises unless the loss and every gradient agree.

    It works in float64, where no rounding moves a ReLU's input across zero, so that the tolerance
    is tight enough to show one wrong row at a sentence's edge.
    """
    model = deepcopy(model).double()
    twin = make_twin(model)
    ours, stock = _loss_and_gradients(model, batch), _loss_and_gradients(twin, batch)
    torch.testing.assert_close(ours, stock, rtol=0, atol=TOLERANCE)
    largest = max((ours[name] - stock[name]).abs().max() for name in ours)
    print(
        f"Loss and all {len(ours) - 1} gradients match {twin.name} "
        f"(largest difference in float64: {largest:.0e})"
    )


def _training_steps(model: TextModel, batches: Sequence[Batch]) -> Call:
    """The layouts are computed here, so that no twin's time includes building its indices."""
    trainer = Trainer(model)
    inputs = [(batch, model.layout(batch.offsets)) for batch in batches]
    return lambda: [trainer.step(batch, layout) for batch, layout in inputs]


def compare(model: TextModel, twins: Sequence[Twin], batches: Iterator[Batch]) -> None:
    """Checks each twin, then prints what a whole training step costs. `model` is not changed."""
    sample = list(islice(batches, TIMED_BATCHES))
    device = sample[0].features.device
    for make_twin in twins:
        check_twin(model, make_twin, sample[0])
    copies = [deepcopy(model), *(make_twin(model) for make_twin in twins)]
    calls = {copy.name: _training_steps(copy, sample) for copy in copies}
    seconds = median_seconds(calls, device)
    tokens = sum(len(batch.features) for batch in sample) // len(sample)
    print(f"\n{f'Step of {tokens:,} tokens on {device}':32}{'time':>12}{'peak memory':>22}")
    for name, call in calls.items():
        print(
            f"{name:32}{1e3 * seconds[name] / len(sample):9.1f} ms"
            f"{seconds[name] / seconds[model.name]:6.1f}x{peak_bytes(call, device) / 1e6:12.1f} MB"
        )
    print(flush=True)
