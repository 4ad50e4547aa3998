import gzip
import shutil
import unicodedata

import pytest
import torch

from examples import corpus
from examples.corpus import Batch, load_corpus, read_conllu
from tests.examples.conftest import SENTENCES, as_conllu

pytestmark = pytest.mark.wiring

SAMPLE = """\
# text = Zoë can't
1\tZoë\tZoë\tPROPN\t_\t_\t2\tnsubj\t_\t_
2-3\tcan't\t_\t_\t_\t_\t_\t_\t_\t_
2\tca\tcan\tAUX\t_\t_\t0\troot\t_\t_
3\tn't\tnot\tPART\t_\t_\t2\tadvmod\t_\t_
3.1\tgo\tgo\tVERB\t_\t_\t_\t_\t2:conj\t_

1\t#\t#\tSYM\t_\t_\t2\tdep\t_\t_
2\t10 000\t10 000\tNUM\t_\t_\t0\troot\t_\t_
"""
ARRAYS = {"tokens_vocab_size": 4, "suffix_vocab_size": 3, "tag_names": ["A", "B"]} | {
    f"{split}_{key}": values
    for split in corpus.SPLITS
    for key, values in {
        "tokens": [1, 2, 3],
        "suffix": [2, 0, 1],
        "shape": [0, 5, 4],
        "tags": [0, 1, 1],
        "offsets": [0, 2, 3],
    }.items()
}


def test_conllu_gives_words_but_no_ranges_or_empty_nodes(tmp_path):
    saved_as = [
        SAMPLE,
        "\ufeff" + SAMPLE.replace("\n", "\r\n"),
        "# only a title\n\n" + SAMPLE.rstrip(),
        unicodedata.normalize("NFD", SAMPLE),
    ]
    for text in saved_as:
        (tmp_path / "a.conllu").write_bytes(text.encode())
        assert read_conllu(tmp_path / "a.conllu") == [
            [("Zoë", "Zoë", "PROPN"), ("ca", "ca", "AUX"), ("n't", "n't", "PART")],
            [("#", "#", "SYM"), ("10 000", "000", "NUM")],
        ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (SAMPLE.replace("NUM", "_").encode(), r"sentence 2: word 2 \('10 000'\) has UPOS '_'"),
        (SAMPLE.replace("\n\n", "\n").encode(), "sentence 1: word 4 .* has ID 1"),
        (SAMPLE.replace("\t", ";").encode(), "sentence 1: .*tabs"),
        (SAMPLE.encode("cp1252"), "is not UTF-8"),
        (b"", "holds no sentence"),
    ],
    ids=["untagged", "joined", "semicolons", "cp1252", "empty"],
)
def test_bad_conllu_names_the_file_and_the_cause(treebank, content, message):
    (treebank / "xx-ud-dev.conllu").write_bytes(content)
    with pytest.raises(ValueError, match=f"xx-ud-dev.conllu.*{message}"):
        load_corpus(treebank)


def test_vocabulary_comes_from_all_training_files_and_no_other(tmp_path):
    files = {"train-a": ["walks/VERB"], "train-b": ["A/DET a/DET"], "test": ["Talks/NOUN a/DET"]}
    for name, sentences in files.items():
        (tmp_path / f"{name}.conllu").write_text(as_conllu(sentences))
    (tmp_path / "train-b.conllu").rename(tmp_path / "Train-b.CONLLU")
    for ignored in ("train.txt", "._train-a.conllu"):
        (tmp_path / ignored).write_text("no treebank")
    loaded = load_corpus(tmp_path)
    assert loaded.vocabulary_sizes == (3, 3, 6)
    assert loaded.splits["train"].offsets.tolist() == [0, 2, 3]
    assert loaded.splits["test"].features.tolist() == [[0, 2, 1], [1, 1, 0]]
    assert [loaded.tag_names[tag] for tag in loaded.splits["test"].labels] == ["NOUN", "DET"]


def test_a_file_that_a_browser_saved_as_text_is_read(treebank):
    (treebank / "train-2.conllu.txt").write_text(as_conllu(["walks/VERB"]))
    assert len(load_corpus(treebank).splits["train"].offsets) - 1 == 2 * len(SENTENCES) + 1


@pytest.mark.parametrize("name", ["train-2.txt", "dev.conll", "dev.conllu.gz", "train/a.conllu"])
def test_a_treebank_under_another_name_is_not_skipped_in_silence(treebank, name):
    (treebank / name).parent.mkdir(exist_ok=True)
    text = as_conllu(["walks/VERB"]).encode()
    (treebank / name).write_bytes(gzip.compress(text) if name.endswith(".gz") else text)
    with pytest.raises(ValueError, match=f"{name.split('/')[0]} would be left out"):
        load_corpus(treebank)


def test_a_copied_file_is_refused(treebank):
    shutil.copy(treebank / "xx-ud-test.conllu", treebank / "xx-ud-dev.conllu")
    with pytest.raises(ValueError, match=r"dev\.conllu and .*test\.conllu hold the same"):
        load_corpus(treebank)


def test_files_must_name_their_split(treebank):
    unnamed = (treebank / "xx-ud-test.conllu").rename(treebank / "latest.conllu")
    with pytest.raises(ValueError, match=r"latest\.conllu must hold one of the words"):
        load_corpus(treebank)
    with pytest.raises(ValueError, match="or a folder of"):
        load_corpus(unnamed)
    unnamed.unlink()
    with pytest.raises(ValueError, match="no test file"):
        load_corpus(treebank)


def test_npz(write_npz):
    loaded = load_corpus(write_npz(ARRAYS))
    assert loaded.vocabulary_sizes == (4, 3, 6)
    assert loaded.splits["dev"].features.tolist() == [[1, 2, 0], [2, 0, 5], [3, 1, 4]]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"test_tags": None}, "no array 'test_tags'"),
        ({"dev_tokens": [1, 4, 3]}, r"dev_tokens\[1\] is 4, expected 0 to 3"),
        ({"dev_shape": [0, 1]}, "dev_shape has 2 entries, expected 3"),
        ({"dev_suffix": [0.5, 1, 1]}, "dev_suffix is float64"),
        ({"train_offsets": [0, 2]}, "train_offsets must rise from 0 to the 3"),
    ],
)
def test_bad_npz_names_the_array(write_npz, change, message):
    with pytest.raises(ValueError, match=message):
        load_corpus(write_npz(ARRAYS | change))


def test_manual_marks_word_ends_and_holds_out_distinct_sentences(monkeypatch):
    text = " ".join(f"Say it {letter} times." for letter in "abcdefghij")
    monkeypatch.setattr(corpus, "topics", {"one": text, "again": text, "rule": "*" * 20})
    splits = corpus.python_manual().splits
    assert [len(split.offsets) - 1 for split in splits.values()] == [8, 1, 1]
    assert splits["test"].labels.tolist() == [0, 0, 1, 0, 1, 1, 0, 0, 0, 0, 0, 1]


def test_select_takes_whole_sentences_in_the_given_order():
    rows = torch.arange(6)
    chosen = Batch(10 * rows, torch.tensor([0, 1, 4, 6]), rows).select(torch.tensor([2, 0]))
    assert [part.tolist() for part in chosen] == [[40, 50, 0], [0, 2, 3], [4, 5, 0]]
