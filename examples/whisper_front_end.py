"""Whisper's two convolutions on a packed batch of clips of different lengths.

    python -m examples.whisper_front_end [--data FOLDER] [--model NAME] [--device cuda]

It loads a trained model with transformers, checks every clip against that model's own layers, and
prints time and memory beside padded batches. Without --data it makes up tones of 1 to 15 seconds.
A padded batch differs in the last row of some clips, whose window reads what the first
convolution made of the padding.
"""

import wave
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import WhisperFeatureExtractor, WhisperModel

import paddle_ops as ops
from examples.inputs import load_or_exit, make_parser
from examples.measure import median_seconds, peak_bytes

RATE, LONGEST_SECONDS = 16_000, 30
SHORTEST_SAMPLES = 400  # One window of the spectrogram.


class PackedFrontEnd(torch.nn.Module):
    """From log-mel frames `[T, mels]` to half as many rows `[T', width]`, and their offsets."""

    def __init__(self, encoder: torch.nn.Module) -> None:
        super().__init__()
        self.conv1 = ops.nn.PackedConv1d.from_conv1d(encoder.conv1)
        self.conv2 = ops.nn.PackedConv1d.from_conv1d(encoder.conv2)

    def forward(self, x: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
        for conv in (self.conv1, self.conv2):
            x, offsets = conv(x, offsets)
            x = F.gelu(x)
        return x, offsets


def stock_front_end(encoder: torch.nn.Module, frames: Tensor) -> Tensor:
    """The encoder's first steps, from `[..., mels, n]` to `[..., n', width]`."""
    return F.gelu(encoder.conv2(F.gelu(encoder.conv1(frames)))).mT


def read_clip(path: Path) -> np.ndarray:
    try:
        with wave.open(str(path)) as file:
            form, data = file.getparams(), file.readframes(file.getnframes())
    except (wave.Error, EOFError) as error:
        raise ValueError(f"{path.name} is not an uncompressed WAV file") from error
    if (form.framerate, form.sampwidth) != (RATE, 2):
        raise ValueError(
            f"{path.name} has {8 * form.sampwidth} bits at {form.framerate} Hz, "
            f"expected 16 bits at {RATE} Hz"
        )
    samples = np.frombuffer(data, np.int16).reshape(-1, form.nchannels).mean(1) / 2**15
    if not SHORTEST_SAMPLES <= len(samples) <= RATE * LONGEST_SECONDS:
        raise ValueError(
            f"{path.name} lasts {len(samples) / RATE:g} s, "
            f"expected {SHORTEST_SAMPLES / RATE:g} to {LONGEST_SECONDS}"
        )
    return samples


def read_clips(folder: Path) -> list[np.ndarray]:
    paths = sorted(path for path in folder.iterdir() if path.suffix.lower() == ".wav")
    if not paths:
        raise ValueError("it holds no .wav file")
    return [read_clip(path) for path in paths]


def made_up_clips() -> list[np.ndarray]:
    """Rising tones in noise. As in speech corpora, short clips are the most common."""
    random, clips = np.random.default_rng(0), []
    for seconds in np.geomspace(1, 15, 16):
        time = np.arange(int(seconds * RATE)) / RATE
        tone = np.sin(2 * np.pi * time * (random.uniform(100, 400) + 50 * time))
        clips.append(0.3 * tone + random.normal(0, 0.01, len(time)))
    return clips


def largest_difference(results: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """Rows of a result beyond those of its clip are padding."""
    return max(float((y[: len(e)] - e).abs().max()) for y, e in zip(results, expected, strict=True))


@torch.inference_mode()
def compare(encoder: torch.nn.Module, clips: list[Tensor]) -> None:
    """Each clip is its log-mel frames, `[n, mels]`."""
    front_end, x = PackedFrontEnd(encoder), torch.cat(clips)
    offsets = ops.lengths_to_offsets(torch.tensor([len(clip) for clip in clips]))
    alone = [stock_front_end(encoder, clip.T) for clip in clips]
    y, bounds = front_end(x, offsets)
    packed = y.split(bounds.diff().tolist())
    torch.testing.assert_close(list(packed), alone, rtol=1e-4, atol=1e-4)
    print(f"{len(clips)} clips, {len(x):,} frames: each matches transformers on that clip alone")

    calls = {"paddle_ops, packed": lambda: front_end(x, offsets)}
    errors = [largest_difference(packed, alone)]
    # The whole encoder takes only the second size.
    for name, length in (("the longest", None), ("30 s", 2 * encoder.max_source_positions)):
        padded = ops.sequence_pad(x, offsets, length=length)[0].mT.contiguous()
        calls[f"stock, padded to {name}"] = lambda padded=padded: stock_front_end(encoder, padded)
        errors.append(largest_difference(stock_front_end(encoder, padded), alone))

    print(f"{'':30}{'ms':>8}{'peak MB':>10}{'largest difference':>20}")
    for (name, seconds), error in zip(median_seconds(calls, x.device).items(), errors):
        peak = peak_bytes(calls[name], x.device)
        print(f"{name:30}{seconds * 1e3:8.1f}{peak / 1e6:10.1f}{error:20.1e}")


def main(arguments: Sequence[str] | None = None) -> None:
    parser = make_parser(__doc__, "a folder of 16-bit WAV files at 16 kHz, of at most 30 s each")
    parser.add_argument("--model", default="openai/whisper-tiny", help="a name or a folder")
    args = parser.parse_args(arguments)
    sounds = made_up_clips() if args.data is None else load_or_exit(read_clips, args.data)
    extract = WhisperFeatureExtractor.from_pretrained(args.model)
    encoder = WhisperModel.from_pretrained(args.model, dtype=torch.float32).encoder.to(args.device)
    options = {"sampling_rate": RATE, "padding": "longest", "return_tensors": "pt"}
    clips = [extract(sound, **options).input_features[0].T.to(args.device) for sound in sounds]
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):  # TF32 would blur the check.
        compare(encoder, clips)


if __name__ == "__main__":
    main()
