import numpy as np
import pytest

SENTENCES = [
    "The/DET dog/NOUN sees/VERB a/DET cat/NOUN ./PUNCT",
    "Zoë/PROPN has/VERB 2/NUM old/ADJ dogs/NOUN",
    "Hello/INTJ",
    "She/PRON sees/VERB",
]


def as_conllu(sentences):
    lines = []
    for sentence in sentences:
        lines.append("# a comment")
        for number, word in enumerate(sentence.split(), 1):
            form, tag = word.split("/")
            lines.append("\t".join([str(number), form, "_", tag, *"______"]))
        lines.append("")
    return "\n".join(lines) + "\n"


@pytest.fixture
def treebank(tmp_path):
    (tmp_path / "xx-ud-train.conllu").write_text(as_conllu(SENTENCES * 2), encoding="utf-8")
    (tmp_path / "xx-ud-test.conllu").write_text(as_conllu(SENTENCES), encoding="utf-8")
    return tmp_path


@pytest.fixture
def write_npz(tmp_path):
    def write(arrays):
        """None leaves an array out."""
        np.savez(tmp_path / "data.npz", **{k: v for k, v in arrays.items() if v is not None})
        return tmp_path / "data.npz"

    return write
