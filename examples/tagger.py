"""Trains a window tagger on packed sentences, after comparing it with its twin in stock PyTorch.

By default it puts the spaces back into Python's own manual. With --data it tags parts of speech.
"""

from collections.abc import Sequence
from copy import deepcopy

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils import prune

from examples.comparison import StockModel, compare
from examples.corpus import Batch, Corpus
from examples.text_training import WIDTH, Embeddings, TextModel, shuffled_batches, start, train
from paddle_ops import nn

ALPHA, BETA = 4.0, 0.25
WINDOW = 5
HIDDEN = 256
SPARSITY = 0.8


class Tagger(TextModel):
    """Ids `[T, 3]` and `offsets [B + 1]` to logits `[T, tags]`."""

    def __init__(self, corpus: Corpus) -> None:
        super().__init__()
        self.embeddings = Embeddings(corpus.vocabulary_sizes)
        self.position = nn.AddPositionEncoding(ALPHA, BETA)
        self.window = nn.ContextProjection(WIDTH, WINDOW, trainable_padding=True)
        torch.nn.init.normal_(self.window.padding_weight, std=0.1)
        pruned = prune.random_unstructured(
            torch.nn.Linear(WINDOW * WIDTH, HIDDEN), "weight", SPARSITY
        )
        self.hidden = nn.SparseLinear.from_linear(pruned)
        self.output = torch.nn.Linear(HIDDEN, len(corpus.tag_names))

    def forward(self, features: Tensor, offsets: Tensor) -> Tensor:
        x = self.position(self.embeddings(features), offsets)
        return self.output(F.relu(self.hidden(self.window(x, offsets))))


class StockTagger(StockModel):
    """Also packed: precomputed encodings, one gather for all windows, and a dense product."""

    name = "stock PyTorch"

    def __init__(self, model: Tagger) -> None:
        super().__init__()
        model = deepcopy(model)
        # Of `window` and `hidden`, only the parameters are used.
        self.embeddings, self.window = model.embeddings, model.window
        self.hidden, self.output = model.hidden, model.output
        rows, columns = model.hidden.weight.coordinates()
        self.cells = rows * (WINDOW * WIDTH) + columns

    def layout(self, offsets: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's encoding, and the rows of `cat([x, padding])` that its window reads."""
        device, lengths, total = offsets.device, offsets.diff(), int(offsets[-1])
        rows = torch.arange(total, device=device)[:, None]
        begin, end = (x.repeat_interleave(lengths)[:, None] for x in (offsets[:-1], offsets[1:]))
        read = rows + torch.arange(WINDOW, device=device) - WINDOW // 2
        beyond = torch.where(read < begin, read - begin, read - end) + total + WINDOW // 2
        exponents = torch.linspace(0, 1, WIDTH // 2, dtype=torch.float64, device=device)
        angles = (rows - begin) / 10000**exponents
        encoding = BETA * torch.cat([angles.sin(), angles.cos()], 1)
        return encoding.to(self.output.weight), read.where((begin <= read) & (read < end), beyond)

    def forward(self, features: Tensor, layout: tuple[Tensor, Tensor]) -> Tensor:
        encoding, read = layout
        x = encoding.add(self.embeddings(features), alpha=ALPHA)
        windows = F.embedding(read, torch.cat([x, self.window.padding_weight])).flatten(1)
        weight = x.new_zeros(HIDDEN * WINDOW * WIDTH).scatter_(0, self.cells, self.hidden.values)
        return self.output(F.relu(F.linear(windows, weight.view(HIDDEN, -1), self.hidden.bias)))


def tag_tokens(sentences: Batch) -> Batch:
    """The task: the corpus's own labels."""
    return sentences


def main(arguments: Sequence[str] | None = None) -> None:
    args, corpus = start(__doc__, arguments)
    model = Tagger(corpus).to(args.device)
    compare(model, [StockTagger], shuffled_batches(corpus.splits["train"], tag_tokens, args.device))
    train(model, corpus, tag_tokens, args)


if __name__ == "__main__":
    main()
