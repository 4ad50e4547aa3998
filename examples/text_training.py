"""What the text models share: options, embeddings, the training step and loop, and accuracy."""

import argparse
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm

from examples.corpus import UNKNOWN, Batch, Corpus, load_corpus, python_manual
from examples.inputs import load_or_exit, make_parser, positive
from paddle_ops import describe_build, optim

BATCH_SIZE = 64
LEARNING_RATE = 3e-3
EMBEDDING_WIDTHS = (64, 24, 8)
WIDTH = sum(EMBEDDING_WIDTHS)

# Makes a model's input and labels from tagged sentences.
Task = Callable[[Batch], Batch]


def start(
    description: str | None, arguments: Sequence[str] | None
) -> tuple[argparse.Namespace, Corpus]:
    """Reads the options and the corpus, seeds torch, and prints what is in use."""
    parser = make_parser(
        description, "a folder of CoNLL-U files or an .npz file (default: Python's own manual)"
    )
    parser.add_argument("--epochs", type=positive, help="default: 3 with --data, otherwise 10")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(arguments)
    args.epochs = args.epochs or (3 if args.data else 10)
    corpus = load_or_exit(load_corpus, args.data) if args.data else python_manual()
    torch.manual_seed(args.seed)
    training = corpus.splits["train"]
    print(describe_build())
    source = args.data or "Python's manual without its spaces"
    print(
        f"\nData: {source}; {len(training.offsets) - 1:,} training sentences, "
        f"{len(training.features):,} tokens, {len(corpus.tag_names)} tags"
    )
    return args, corpus


class Embeddings(torch.nn.Module):
    """Ids `[T, 3]` to `[T, WIDTH]`, with row-sparse gradients."""

    def __init__(self, vocabulary_sizes: Sequence[int]) -> None:
        super().__init__()
        self.tables = torch.nn.ParameterList(
            0.1 * torch.randn(size, width)
            for size, width in zip(vocabulary_sizes, EMBEDDING_WIDTHS)
        )

    def forward(self, features: Tensor) -> Tensor:
        columns = zip(features.unbind(1), self.tables)
        return torch.cat([F.embedding(ids, table, sparse=True) for ids, table in columns], 1)


class TextModel(torch.nn.Module):
    """Called as `model(features, model.layout(offsets))`; returns logits."""

    name = "paddle_ops"
    embeddings: Embeddings

    def layout(self, offsets: Tensor) -> Any:
        """What the model must know of the sentences' boundaries. A data loader could compute it."""
        return offsets

    def optimizers(self) -> Sequence[torch.optim.Optimizer]:
        """Adam on the rows that a batch touched, and on all dense parameters."""
        return [optim.Adam(self.parameters(), LEARNING_RATE, fused=True)]

    def backward(self, batch: Batch, layout: Any) -> Tensor:
        """Sets every parameter's gradient, and returns the loss."""
        loss = F.cross_entropy(self(batch.features, layout), batch.labels)
        loss.backward()
        return loss.detach()


class Trainer:
    def __init__(self, model: TextModel) -> None:
        self.model, self.optimizers = model, model.optimizers()

    def step(self, batch: Batch, layout: Any) -> Tensor:
        loss = self.model.backward(batch, layout)
        for optimizer in self.optimizers:
            optimizer.step()
            optimizer.zero_grad()
        return loss


def shuffled_batches(sentences: Batch, task: Task, device: torch.device) -> Iterator[Batch]:
    for chosen in torch.randperm(len(sentences.offsets) - 1).split(BATCH_SIZE):
        yield task(sentences.select(chosen)).to(device)


def train(model: TextModel, corpus: Corpus, task: Task, args: argparse.Namespace) -> None:
    """Trains for `args.epochs`, then prints the accuracy on each held-out split."""
    trainer, sentences = Trainer(model), corpus.splits["train"]
    steps = args.epochs * len(range(0, len(sentences.offsets) - 1, BATCH_SIZE))
    with tqdm(total=steps, desc="Training", unit="step") as progress:
        for epoch in range(1, args.epochs + 1):
            for batch in shuffled_batches(sentences, task, args.device):
                # Hiding a tenth of the tokens teaches the model what to do with unknown ones.
                tokens = batch.features[:, 0]
                tokens.masked_fill_(torch.rand(len(tokens), device=args.device) < 0.1, UNKNOWN)
                loss = trainer.step(batch, batch.offsets)
                progress.set_postfix(epoch=epoch, loss=f"{loss:.3f}", refresh=False)
                progress.update()
    for name, held_out in corpus.splits.items():
        if name != "train":
            _print_accuracy(name, model, shuffled_batches(held_out, task, args.device))


@torch.no_grad()
def _print_accuracy(name: str, model: TextModel, batches: Iterator[Batch]) -> None:
    pairs = [(model(b.features, b.offsets).argmax(1), b.labels) for b in batches]
    guesses, labels = (torch.cat(parts) for parts in zip(*pairs))
    right, commonest = int((guesses == labels).sum()), int(labels.bincount().max())
    print(
        f"{name.capitalize()} accuracy: {right / len(labels):.2%} "
        f"(always guessing the commonest label: {commonest / len(labels):.2%})"
    )
