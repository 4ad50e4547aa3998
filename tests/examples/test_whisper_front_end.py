"""The model here is tiny and untrained, so nothing is downloaded."""

import wave

import numpy as np
import pytest
import torch

transformers = pytest.importorskip("transformers")

from examples.whisper_front_end import PackedFrontEnd, main, read_clips  # noqa: E402

pytestmark = pytest.mark.wiring


@pytest.fixture(scope="module")
def model():
    sizes = {"layers": 1, "attention_heads": 1, "ffn_dim": 8}
    sizes = {f"{side}_{k}": size for side in ("encoder", "decoder") for k, size in sizes.items()}
    return transformers.WhisperModel(transformers.WhisperConfig(d_model=8, **sizes)).eval()


def write_clip(path, samples, rate=16_000):
    """`samples` is `[n, channels]`."""
    with wave.open(str(path), "wb") as file:
        file.setparams((samples.shape[1], 2, rate, 0, "NONE", ""))
        file.writeframes(samples.astype(np.int16).tobytes())


@torch.no_grad()
def test_the_front_end_gives_what_the_encoder_feeds_its_first_layer(model):
    encoder, x = model.encoder, torch.randn(3007, 80)
    y, offsets = PackedFrontEnd(encoder)(x, torch.tensor([0, 7, 3007]))
    states = encoder(x[7:].T[None], output_hidden_states=True).hidden_states
    assert offsets.tolist() == [0, 4, 1504]
    torch.testing.assert_close(y[4:] + encoder.embed_positions.weight, states[0][0])


def test_it_runs_on_a_folder_of_clips(model, tmp_path, capsys):
    model.save_pretrained(tmp_path)
    transformers.WhisperFeatureExtractor().save_pretrained(tmp_path)
    for name, shape in (("a.wav", (8160, 1)), ("b.WAV", (400, 2))):
        write_clip(tmp_path / name, np.random.default_rng(0).integers(-9999, 9999, shape))
    main(["--model", str(tmp_path), "--data", str(tmp_path)])
    lines = capsys.readouterr().out.splitlines()
    assert lines[0].startswith("2 clips, 53 frames: each matches") and len(lines) == 5


def test_clips_are_mixed_to_one_channel_or_refused(tmp_path):
    path = tmp_path / "a.wav"
    with pytest.raises(ValueError, match=r"no \.wav file"):
        read_clips(tmp_path)
    write_clip(path, np.tile([2**14, 0], (400, 1)))
    assert read_clips(tmp_path)[0].tolist() == [0.25] * 400
    for count, rate, match in [(400, 8000, "at 8000 Hz"), (496_000, 16_000, "lasts 31 s")]:
        write_clip(path, np.zeros((count, 1)), rate)
        with pytest.raises(ValueError, match=match):
            read_clips(tmp_path)
    path.write_bytes(b"ID3")
    with pytest.raises(ValueError, match=r"a\.wav is not an uncompressed WAV"):
        read_clips(tmp_path)
