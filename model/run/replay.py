"""Runs a decoder's layers in turn, replaying a recording when a step has a recent one's shape."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from corelm.ops import BatchLayout
from corelm.ops.runtime.tape import Tape

MOST_TAPED_TOKENS = 64  # in all recordings together; in larger steps, Python's share is slight


class Recording(NamedTuple):
    tape: Tape
    inputs: list[Tensor]
    outputs: tuple[Tensor, Tensor]


class LayerStack:
    def __init__(self, layers: Sequence[Any], run_layer: Callable[..., tuple[Tensor, Tensor]]):
        self.layers = layers
        self.run_layer = run_layer  # torch.compile replaces this from outside
        # A tape sees only kernels, so this may be set only once `check_replay` has passed.
        self.replays = False
        self._recordings: dict[tuple[torch.Size, ...], Recording] = {}  # the last used is last

    def __call__(self, x: Tensor, layout: BatchLayout, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The stream at `rows`, as two terms that are valid until the next call."""
        if self.replays and len(rows) == len(x) <= MOST_TAPED_TOKENS:
            return self._replay(x, layout)
        residual = torch.zeros_like(x)
        for layer in self.layers[:-1]:
            x, residual = self.run_layer(layer, x, residual, layout)
        return self.run_layer(self.layers[-1], x, residual, layout, rows)

    def _replay(self, x: Tensor, layout: BatchLayout) -> tuple[Tensor, Tensor]:
        inputs, recordings = [x, *layout], self._recordings
        shapes = tuple(tensor.shape for tensor in inputs)
        if recording := recordings.pop(shapes, None):
            for recorded, new in zip(recording.inputs, inputs, strict=True):
                recorded.copy_(new)
            recording.tape.replay()
        else:
            while len(x) + sum(len(r.inputs[0]) for r in recordings.values()) > MOST_TAPED_TOKENS:
                del recordings[next(iter(recordings))]
            recording = self._record([tensor.clone() for tensor in inputs])
        recordings[shapes] = recording
        return recording.outputs

    def _record(self, inputs: list[Tensor]) -> Recording:
        tape, layout = Tape(), BatchLayout(*inputs[1:])
        x, residual = inputs[0], torch.zeros_like(inputs[0])
        for layer in self.layers:
            with tape.record_layer():
                x, residual = self.run_layer(layer, x, residual, layout)
        return Recording(tape, inputs, (x, residual))
