"""Silero's voice detector, run on its own weights a minute of sound at a time.

Its package is never imported: that would set torch to one thread for the whole process.
"""

from collections.abc import Iterable, Iterator
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file
from torch.nn.functional import conv1d, linear, pad

from mmhandlers.errors import StartupError

RATE = 16_000
FRAME = 512  # samples that get one probability
CONTEXT = 64  # samples seen before a frame, and mirrored after it
SPECTRUM, HOP = 256, 128  # samples
LAYERS = {"conv1": (4, 1), "conv2": (4, 2), "conv3": (2, 2), "conv4": (1, 1)}  # places in a frame, and stride


class VoiceDetector:
    """Runs on the CPU, where it does not hold up the device's thread. Threads may share it."""

    def __init__(self) -> None:
        package = find_spec("silero_vad")
        if not package or not package.origin:
            raise StartupError("Transcription needs the package silero-vad. Add it to requirements.txt.")
        weights = load_file(Path(package.origin).parent / "data/silero_vad_16k.safetensors")
        self._basis = weights["stft_conv.weight"][:, 0]
        self._layers = [
            _as_matrix(weights[f"{name}.weight"], weights[f"{name}.bias"], *shape)
            for name, shape in LAYERS.items()
        ]
        # In float32 torch would wake all its threads for each frame, which takes longer than the frame.
        self._lstm = torch.nn.LSTM(128, 128, dtype=torch.float64).requires_grad_(False)
        self._lstm.load_state_dict(
            {name: weights[f"lstm_cell.{name.removesuffix('_l0')}"] for name in self._lstm.state_dict()}
        )
        self._output = weights["final_conv.weight"][..., 0], weights["final_conv.bias"]

    def probabilities(self, blocks: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        """Yield each frame's chance of being speech. Every block but the last holds whole frames."""
        state, before = None, torch.zeros(CONTEXT)
        for block in blocks:
            samples = pad(torch.cat([before, torch.from_numpy(block)]), (0, -len(block) % FRAME))
            before = samples[-CONTEXT:]
            hidden, state = self._lstm(
                self._features(samples.unfold(0, CONTEXT + FRAME, FRAME)).double(), state
            )
            yield linear(hidden.float().relu_(), *self._output).sigmoid()[:, 0].numpy()

    def _features(self, frames: torch.Tensor) -> torch.Tensor:
        pieces = pad(frames, (0, CONTEXT), "reflect").unfold(1, SPECTRUM, HOP).contiguous()
        real, imaginary = linear(pieces, self._basis).square_().chunk(2, dim=-1)
        hidden = (real + imaginary).sqrt_().flatten(1)
        for weight, bias in self._layers:
            hidden = linear(hidden, weight, bias).relu_()
        return hidden


def _as_matrix(
    weight: torch.Tensor, bias: torch.Tensor, places: int, stride: int
) -> tuple[torch.Tensor, ...]:
    """Write a convolution over so few places as one linear layer, which is several times faster."""
    inputs = torch.eye(places * weight.shape[1]).unflatten(1, (places, -1)).mT
    outputs = conv1d(inputs, weight, stride=stride, padding=1).mT
    return outputs.flatten(1).T.contiguous(), bias.repeat(outputs.shape[1])
