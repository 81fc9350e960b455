"""Replays a recording of the layers' kernel calls when a step has a recent one's shape."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from corelm.model.layers import LayerStack, Stream
from corelm.ops.layer import Layer
from corelm.ops.layout import BatchLayout
from corelm.ops.runtime.tape import Tape

MOST_TAPED_TOKENS = 64  # in all recordings together; in larger steps, Python's share is slight


class Recording(NamedTuple):
    tape: Tape
    inputs: list[Tensor]
    outputs: Stream


class ReplayingStack(LayerStack):
    def __init__(self, layers: Sequence[Layer], run_layer: Callable[..., Stream]) -> None:
        super().__init__(layers, run_layer)
        self.recordings: dict[tuple[torch.Size, ...], Recording] = {}  # the last used is last

    def __call__(self, x: Tensor, layout: BatchLayout, rows: Tensor) -> Stream:
        """The results are valid until the next call."""
        if len(rows) < len(x) or len(x) > MOST_TAPED_TOKENS:
            return super().__call__(x, layout, rows)
        inputs = [x, *layout]
        shapes = tuple(tensor.shape for tensor in inputs)
        recording = self.recordings.pop(shapes, None)
        if recording is None:
            self.recordings[shapes] = recording = self._record(inputs)
            return recording.outputs
        self.recordings[shapes] = recording
        if recording.tape.missed_op:
            return super().__call__(x, layout, rows)
        for recorded, new in zip(recording.inputs, inputs, strict=True):
            recorded.copy_(new)
        recording.tape.replay()
        return recording.outputs

    def _record(self, inputs: list[Tensor]) -> Recording:
        recordings, tokens = self.recordings, len(inputs[0])
        while tokens + sum(len(r.inputs[0]) for r in recordings.values()) > MOST_TAPED_TOKENS:
            del recordings[next(iter(recordings))]
        tape, inputs = Tape(), [tensor.clone() for tensor in inputs]
        x, residual, layout = inputs[0], torch.zeros_like(inputs[0]), BatchLayout(*inputs[1:])
        for layer in self.layers:
            with tape.record_layer():
                x, residual = self.run_layer(layer, x, residual, layout)
        return Recording(tape, inputs, (x, residual))
