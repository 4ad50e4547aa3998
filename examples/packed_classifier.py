"""Trains a sentence classifier that stays packed: convolution, softmax attention, then pooling.

It learns to spot sentences in which a third of the tokens have been put in reverse order.
First it is compared with two twins in stock PyTorch: one pads each sentence to the longest in the
batch, and one lays the sentences in a row with zeros between them.
"""

from collections.abc import Sequence
from copy import deepcopy

import torch
import torch.nn.functional as F
from torch import Tensor

from examples.comparison import StockModel, compare
from examples.corpus import Batch, Corpus
from examples.text_training import WIDTH, Embeddings, TextModel, shuffled_batches, start, train
from paddle_ops import nn, sequence_softmax

WINDOW = 5
HIDDEN = 128


class Classifier(TextModel):
    """Ids `[T, 3]` and `offsets [B + 1]` to logits `[B, 2]`."""

    def __init__(self, corpus: Corpus) -> None:
        super().__init__()
        self.embeddings = Embeddings(corpus.vocabulary_sizes)
        self.conv = nn.SequenceConv(WIDTH, HIDDEN, WINDOW)
        self.score = torch.nn.Linear(HIDDEN, 1, bias=False)
        self.pool = nn.SequencePool("sum")
        self.output = torch.nn.Linear(HIDDEN, 2)

    def forward(self, features: Tensor, offsets: Tensor) -> Tensor:
        h = F.relu(self.conv(self.embeddings(features), offsets))
        attention = sequence_softmax(self.score(h), offsets)
        return self.output(self.pool(attention * h, offsets))


class StockClassifier(StockModel):
    def __init__(self, model: Classifier) -> None:
        super().__init__()
        model = deepcopy(model)
        self.embeddings, self.score, self.output = model.embeddings, model.score, model.output
        self.conv = model.conv  # Only its parameters are used.

    def convolve(self, features: Tensor, slots: Tensor, rows: int, length: int) -> Tensor:
        """Puts the tokens into `slots` of a grid of zeros; gives `[rows, length, HIDDEN]`."""
        x = self.embeddings(features)
        grid = x.new_zeros(rows * length, WIDTH).index_copy_(0, slots, x)
        # A channels-last conv2d, since conv1d would transpose the activations there and back.
        image = grid.view(rows, 1, length, WIDTH).permute(0, 3, 1, 2)
        filters = self.conv.weight.T.contiguous().view(HIDDEN, 1, WINDOW, WIDTH).permute(0, 3, 1, 2)
        out = F.conv2d(image, filters, self.conv.bias, padding=(0, WINDOW // 2))
        return out.permute(0, 2, 3, 1).squeeze(1)


class PaddedClassifier(StockClassifier):
    name = "stock PyTorch, padded"

    def layout(self, offsets: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's place in the padded batch, and the mask `[B, longest]` of the padding."""
        lengths = offsets.diff()
        padding = torch.arange(int(lengths.max()), device=offsets.device) >= lengths[:, None]
        return (~padding).flatten().nonzero()[:, 0], padding

    def forward(self, features: Tensor, layout: tuple[Tensor, Tensor]) -> Tensor:
        slots, padding = layout
        h = F.relu(self.convolve(features, slots, *padding.shape))
        attention = self.score(h).squeeze(2).masked_fill(padding, -torch.inf).softmax(1)
        return self.output(torch.bmm(attention[:, None], h).squeeze(1))


class GappedClassifier(StockClassifier):
    name = "stock PyTorch, with gaps"

    def layout(self, offsets: Tensor) -> tuple[Tensor, Tensor, int]:
        """Each token's place in the row and its sentence, and the number of sentences."""
        owners = torch.repeat_interleave(offsets.diff())
        slots = torch.arange(len(owners), device=offsets.device) + WINDOW // 2 * owners
        return slots, owners, len(offsets) - 1

    def forward(self, features: Tensor, layout: tuple[Tensor, Tensor, int]) -> Tensor:
        slots, owners, count = layout
        row = self.convolve(features, slots, 1, len(slots) + WINDOW // 2 * count).squeeze(0)
        h = F.relu(row.index_select(0, slots))
        scores = self.score(h).squeeze(1)
        tops = h.new_full((count,), -torch.inf).scatter_reduce_(0, owners, scores.detach(), "amax")
        weights = (scores - tops[owners]).exp()
        totals = h.new_zeros(count).index_add_(0, owners, weights)
        sums = h.new_zeros(count, HIDDEN).index_add_(0, owners, weights[:, None] * h)
        return self.output(sums / totals[:, None])


def spot_reversals(sentences: Batch) -> Batch:
    """The task: half of the sentences that are long enough get a stretch reversed, and label 1."""
    lengths = sentences.offsets.diff()
    changed = (torch.rand(len(lengths)) < 0.5) & (lengths >= 6)
    sizes = changed * (lengths // 3)
    first = sentences.offsets[:-1] + (torch.rand(len(lengths)) * (lengths - sizes + 1)).long()
    begin, end = first.repeat_interleave(lengths), (first + sizes).repeat_interleave(lengths)
    rows = torch.arange(len(begin))
    order = torch.where((begin <= rows) & (rows < end), begin + end - 1 - rows, rows)
    return Batch(sentences.features[order], sentences.offsets, changed.long())


def main(arguments: Sequence[str] | None = None) -> None:
    args, corpus = start(__doc__, arguments)
    model = Classifier(corpus).to(args.device)
    batches = shuffled_batches(corpus.splits["train"], spot_reversals, args.device)
    compare(model, [PaddedClassifier, GappedClassifier], batches)
    train(model, corpus, spot_reversals, args)


if __name__ == "__main__":
    main()
