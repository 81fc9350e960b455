"""Runs a long step's layers as one call to C++, in which small ops join their products."""

import math

import torch
from torch import Tensor

from corelm.model.layers import CausalLM, LayerStack, Stream
from corelm.model.run.batch import Chunk, flatten
from corelm.model.run.replay import FEW_TOKENS
from corelm.ops.layer import Layer
from corelm.ops.layout import BatchLayout
from corelm.ops.runtime.recording import Recording, TapedStep
from corelm.ops.runtime.tape import Buffers, NotReplayableError, Tape

LEAST_TOKENS = 128  # a shorter step is not worth the time of a recording
MOST_TOKENS = 2048  # the longest default step. Only the rows that are used take memory.


def replay_prefill(model: CausalLM, spare_bytes: int) -> int:
    """Its buffers stay, so it may take a quarter of the spare memory. Returns the rest."""
    if not (model.replays and model.stack.run_layer is Layer.__call__ and len(model.layers) > 1):
        return spare_bytes
    model.stack = ReplayedStack(model, spare_bytes // 4)
    return spare_bytes - spare_bytes // 4


class ReplayedStack(LayerStack):
    """The last layer runs from Python, as it needs few rows."""

    def __init__(self, model: CausalLM, most_bytes: int) -> None:
        super().__init__(model.layers)
        self._kernels, self._width = model.lm_head.kernels, model.lm_head.hidden_size
        self._most_bytes, self._most_tokens = most_bytes, MOST_TOKENS
        self.recording: Recording | None = None

    def __call__(self, x: Tensor, layout: BatchLayout, rows: Tensor) -> Stream:
        is_wanted = len(x) >= LEAST_TOKENS and not len(layout.token_inputs)
        if is_wanted and self._most_tokens and not self.recording:
            self._record()
        if not (is_wanted and self.recording and len(x) <= self._most_tokens):
            return super().__call__(x, layout, rows)
        self.recording.replay(len(x), (x, torch.zeros_like(x), *layout[:-1]))
        stream = (part[: len(x)] for part in self._result)
        return self.run_layer(self.layers[-1], *stream, layout, rows)

    def _record(self) -> None:
        buffers: Buffers = {}
        try:
            large, self._result = self._tape(MOST_TOKENS, buffers)
            self.recording = Recording(self._kernels, large, self._tape(FEW_TOKENS, {})[0])
        except NotReplayableError:
            self._most_tokens = 0
            return
        share = self._most_bytes / sum(buffer.nbytes for buffer in buffers.values())
        self._most_tokens = math.floor(min(1, share) * MOST_TOKENS)

    def _tape(self, tokens: int, buffers: Buffers) -> tuple[TapedStep, Stream]:
        layout, tape = flatten([Chunk([0], 0, [0, 0], 1)] * tokens)[1], Tape(buffers)
        first = stream = torch.empty(tokens, self._width), torch.empty(tokens, self._width)
        with tape.record():
            for layer in self.layers[:-1]:
                tape.next_layer()
                stream = self.run_layer(layer, *stream, layout)
        if {x.data_ptr() for x in stream} & {x.data_ptr() for x in first}:
            raise NotReplayableError("a result is an input, which a replay does not fill")
        return TapedStep(tokens, (*first, *layout[:-1]), tape.calls), stream
