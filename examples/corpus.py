"""Packed, tagged sentences: from Python's own manual, CoNLL-U files or an `.npz` file."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import combinations
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import conllu
import torch
from conllu.exceptions import ParseException
from torch import Tensor

from examples.inputs import Archive
from paddle_ops import lengths_to_offsets

SPLITS = ("train", "dev", "test")
UNIVERSAL_TAGS = (
    *("ADJ", "ADP", "ADV", "AUX", "CCONJ", "DET", "INTJ", "NOUN", "NUM"),
    *("PART", "PRON", "PROPN", "PUNCT", "SCONJ", "SYM", "VERB", "X"),
)
UNKNOWN = 0  # The id of a token or a suffix that training never saw.
SHAPES = 6


class Batch(NamedTuple):
    features: Tensor  # [T, 3]: the ids of each token, its suffix and its shape
    offsets: Tensor  # [B + 1]
    labels: Tensor  # [T], or [B] for a task on whole sentences

    def select(self, sentences: Tensor) -> "Batch":
        """The given sentences of a batch that has a label per token."""
        lengths = self.offsets[sentences + 1] - self.offsets[sentences]
        offsets = lengths_to_offsets(lengths)
        shifts = (self.offsets[sentences] - offsets[:-1]).repeat_interleave(lengths)
        rows = torch.arange(len(shifts)) + shifts
        return Batch(self.features[rows], offsets, self.labels[rows])

    def to(self, device: torch.device) -> "Batch":
        return Batch(*(part.to(device) for part in self))


class Corpus(NamedTuple):
    splits: dict[str, Batch]  # "train", "test" and perhaps "dev"
    vocabulary_sizes: tuple[int, int, int]
    tag_names: Sequence[str]


class Token(NamedTuple):
    form: str
    suffix: str
    tag: str


def word_shape(form: str) -> int:
    """0 lower case, 1 capitalised, 2 upper case, 3 other, 4 has a digit, 5 has no letters.

    >>> [word_shape(form) for form in ("cat", "I", "USA", "iPod", "B2B", "?")]
    [0, 1, 2, 3, 4, 5]
    """
    if any(map(str.isdigit, form)):
        return 4
    if not any(map(str.isalpha, form)):
        return 5
    return 0 if form.islower() else 1 if form.istitle() else 2 if form.isupper() else 3


def _numbered(texts: Iterable[str]) -> dict[str, int]:
    ranked = Counter(text.lower() for text in texts).most_common()
    return {text: number for number, (text, _) in enumerate(ranked, UNKNOWN + 1)}


def _encode(splits: dict[str, list[list[Token]]], tag_names: Sequence[str]) -> Corpus:
    known = [token for sentence in splits["train"] for token in sentence]
    forms, suffixes = _numbered(t.form for t in known), _numbered(t.suffix for t in known)

    def ids(token: Token) -> tuple[int, int, int, int]:
        form, suffix = token.form.lower(), token.suffix.lower()
        shape, tag = word_shape(token.form), tag_names.index(token.tag)
        return forms.get(form, UNKNOWN), suffixes.get(suffix, UNKNOWN), shape, tag

    def pack(sentences: list[list[Token]]) -> Batch:
        table = torch.tensor([ids(token) for sentence in sentences for token in sentence])
        offsets = lengths_to_offsets(torch.tensor([len(sentence) for sentence in sentences]))
        return Batch(table[:, :3], offsets, table[:, 3])

    packed = {name: pack(sentences) for name, sentences in splits.items()}
    return Corpus(packed, (len(forms) + 1, len(suffixes) + 1, SHAPES), tag_names)


def _without_spaces(sentence: str) -> list[Token]:
    words = sentence.split()
    text = "".join(words)
    tags = [tag for word in words for tag in ["inside"] * (len(word) - 1) + ["last"]]
    return [Token(text[i], text[max(i - 2, 0) : i + 1], tag) for i, tag in enumerate(tags)]


def python_manual() -> Corpus:
    """The text of `help()` without its spaces. A character's tag says whether a word ends there.

    A character's suffix is the three characters that end with it. No sentence occurs twice.
    """
    pieces = re.split(r"\n\n|(?<=\.)\s", "\n\n".join(topics.values()))
    distinct = {"".join(piece.split()): piece for piece in pieces}
    splits: dict[str, list[list[Token]]] = {name: [] for name in SPLITS}
    prose = (
        piece
        for text, piece in distinct.items()
        if 10 <= len(text) <= 250 and sum(map(str.isalpha, text)) > 0.7 * len(text)
    )
    for number, piece in enumerate(prose):
        splits[{8: "dev", 9: "test"}.get(number % 10, "train")].append(_without_spaces(piece))
    return _encode(splits, ("inside", "last"))


def _tagged_words(sentence: conllu.TokenList) -> Iterator[Token]:
    # Ranges of several words, and empty nodes, have tuples as ids.
    words = (word for word in sentence if not isinstance(word.get("id"), tuple))
    for number, word in enumerate(words, 1):
        form, tag = unicodedata.normalize("NFC", word.get("form", "")), word.get("upos")
        if word.get("id") != number:
            raise ValueError(
                f"word {number} ({form!r}) has ID {word.get('id')}; expected IDs from 1 up, "
                "and an empty line after each sentence"
            )
        if tag not in UNIVERSAL_TAGS:
            raise ValueError(
                f"word {number} ({form!r}) has UPOS {tag!r}, "
                f"expected one of {' '.join(UNIVERSAL_TAGS)}"
            )
        yield Token(form, form[-3:], tag)


def read_conllu(path: Path) -> list[list[Token]]:
    """The sentences of a CoNLL-U file, with their universal part-of-speech tags."""
    sentences = []
    try:
        with path.open(encoding="utf-8-sig") as file:
            for sentence in conllu.parse_incr(file):
                if words := list(_tagged_words(sentence)):
                    sentences.append(words)
    except UnicodeDecodeError as error:
        raise ValueError(f"{path.name} is not UTF-8, which CoNLL-U requires: {error}") from error
    except (ParseException, ValueError) as error:
        raise ValueError(f"{path.name}, sentence {len(sentences) + 1}: {error}") from error
    if not sentences:
        raise ValueError(f"{path.name} holds no sentence")
    return sentences


def _splits_named(path: Path) -> set[str]:
    return set(re.findall("[a-z]+", path.name.lower())) & set(SPLITS)


def _may_hold_a_treebank(path: Path) -> bool:
    """A treebank's folder also has a licence, notes and raw text, such as `en_ewt-ud-dev.txt`."""
    if path.is_dir():
        return bool(_splits_named(path))
    with path.open("rb") as file:
        has_word_line = re.search(rb"(?m)^1(\t[^\t\n]+){9}$", file.read(2**16))
    return ".conll" in path.name.lower() or bool(has_word_line and _splits_named(path))


def _treebank_files(folder: Path) -> Iterator[Path]:
    for path in sorted(folder.iterdir()):
        if path.name.startswith("."):
            continue
        if path.name.lower().endswith((".conllu", ".conllu.txt")):  # Browsers and Notepad add .txt.
            yield path
        elif _may_hold_a_treebank(path):
            raise ValueError(
                f"{path.name} would be left out, since only .conllu files in the folder itself are "
                "read: rename it, unpack it or move it away"
            )


def _load_treebank(folder: Path) -> Corpus:
    splits: dict[str, list[list[Token]]] = {}
    files = {path: read_conllu(path) for path in _treebank_files(folder)}
    for (first, sentences), (second, others) in combinations(files.items(), 2):
        if sentences == others:
            raise ValueError(f"{first.name} and {second.name} hold the same sentences")
    for path, sentences in files.items():
        named = _splits_named(path)
        if len(named) != 1:
            raise ValueError(f"the name {path.name} must hold one of the words train, dev and test")
        splits.setdefault(named.pop(), []).extend(sentences)
    for name in ("train", "test"):
        if name not in splits:
            raise ValueError(f"it has no {name} file, such as en_ewt-ud-{name}.conllu")
    return _encode(splits, UNIVERSAL_TAGS)


def _load_archive(archive: Archive) -> Corpus:
    tag_names = archive.array("tag_names").tolist()
    tokens, suffixes = (int(archive.array(f"{kind}_vocab_size")) for kind in ("tokens", "suffix"))
    limits = {"tokens": tokens, "suffix": suffixes, "shape": SHAPES}

    def split(name: str) -> Batch:
        tags, offsets = archive.ids(f"{name}_tags", len(tag_names)), archive.ids(f"{name}_offsets")
        if offsets[0] != 0 or offsets[-1] != len(tags) or (offsets.diff() < 1).any():
            raise ValueError(f"{name}_offsets must rise from 0 to the {len(tags)} of {name}_tags")
        columns = [archive.ids(f"{name}_{key}", limit, len(tags)) for key, limit in limits.items()]
        return Batch(torch.stack(columns, 1), offsets, tags)

    return Corpus({name: split(name) for name in SPLITS}, (tokens, suffixes, SHAPES), tag_names)


def load_corpus(path: Path) -> Corpus:
    """Reads a treebank's folder, or an `.npz` file.

    The folder holds `.conllu` files with train, test and optionally dev in their names. The file
    holds `{train,dev,test}_{tokens,suffix,shape,tags,offsets}`, `tokens_vocab_size`,
    `suffix_vocab_size` and `tag_names`.
    """
    if path.is_dir():
        return _load_treebank(path)
    if path.suffix != ".npz":
        raise ValueError("expected an .npz file, or a folder of .conllu files")
    return _load_archive(Archive(path))
