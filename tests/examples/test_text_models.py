import re

import pytest
import torch

from examples import packed_classifier, tagger
from examples.comparison import check_twin
from examples.corpus import Batch, load_corpus, python_manual
from examples.text_training import Trainer
from tests.support import offsets_of

pytestmark = pytest.mark.wiring


def test_tagger_matches_its_twin_and_learns_a_small_treebank(treebank, device, capsys):
    tagger.main(["--data", str(treebank), "--epochs", "40", "--device", device])
    printed = capsys.readouterr().out
    assert "CPU kernels" in printed
    assert "all 8 gradients match stock PyTorch" in printed
    assert len(re.findall(r"\d ms .* MB", printed)) == 2
    assert "Test accuracy: 100.00%" in printed


def test_classifier_matches_both_twins(treebank, device, capsys):
    packed_classifier.main(["--data", str(treebank), "--epochs", "1", "--device", device])
    printed = capsys.readouterr().out
    assert printed.count("all 8 gradients match stock PyTorch") == 2
    assert len(re.findall(r"\d ms .* MB", printed)) == 3


def test_classifier_fits_a_batch_of_the_default_text():
    corpus = python_manual()
    batch = packed_classifier.spot_reversals(corpus.splits["train"].select(torch.arange(8)))
    trainer = Trainer(packed_classifier.Classifier(corpus))
    losses = [trainer.step(batch, batch.offsets) for _ in range(30)]
    assert losses[-1] < losses[0] / 10


def test_comparison_catches_a_window_that_crosses_sentences(treebank):
    class Leaky(tagger.Tagger):
        def forward(self, features, offsets):
            x = self.position(self.embeddings(features), offsets)
            return self.output(self.hidden(self.window(x, offsets[[0, -1]])).relu())

    corpus = load_corpus(treebank)
    with pytest.raises(AssertionError, match="not close"):
        check_twin(Leaky(corpus), tagger.StockTagger, corpus.splits["train"])


def test_reversals_stay_inside_the_sentences_labelled_so():
    lengths = [1, 5, 6, 8, 13] * 10
    rows = torch.arange(sum(lengths))
    batch = packed_classifier.spot_reversals(Batch(rows, offsets_of(lengths), rows))
    assert 5 < batch.labels.sum() < 25
    for before, after, label in zip(
        rows.split(lengths), batch.features.split(lengths), batch.labels
    ):
        assert after.sort().values.equal(before)
        assert (after != before).sum() == label * (len(before) // 3)


def test_bad_options_end_with_a_message(tmp_path, capsys):
    (tmp_path / "text.npz").write_text("plain text")
    for name, cause in {"text.npz": "not a zip file", "absent.npz": "No such file"}.items():
        with pytest.raises(SystemExit, match=f"Cannot use .*{name}: .*{cause}"):
            tagger.main(["--data", str(tmp_path / name)])
    for option, cause in {"--epochs=0": "1 or more", "--device=cuda:99": "can use only"}.items():
        with pytest.raises(SystemExit):
            tagger.main([option])
        assert cause in capsys.readouterr().err
