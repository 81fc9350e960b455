"""Records a whole step, from token ids to new tokens, and replays it for any batch and context."""

from collections.abc import Callable, Sequence
from copy import copy
from typing import NamedTuple

import torch
from torch import Tensor

from corelm.configs.engine import MOST_REPLAYED_TOKENS
from corelm.model.layers import ALL_ROWS, CausalLM, LayerStack, Stream
from corelm.model.run.batch import Chunk, flat_arrays, flatten
from corelm.model.sampling.bitmask import words
from corelm.model.sampling.scores import Floats
from corelm.ops.layer import Layer
from corelm.ops.layout import BatchLayout
from corelm.ops.runtime.compiled_recording import CompiledRecording
from corelm.ops.runtime.recording import Recording, TapedStep
from corelm.ops.runtime.tape import Buffers, Tape
from corelm.ops.sampler import Draw

FEW_TOKENS = 2  # in the second tape; with one token, torch would not keep the strides of views
TOP_K_STEP = 8  # a top k is rounded up to a multiple of this, so that few recordings are needed


class HeadInputs(NamedTuple):
    """The last arguments of VocabHead.sample."""

    allowed: Tensor
    required: Tensor
    settings: Tensor | memoryview
    adjustments: Tensor


class Outputs(NamedTuple):
    tokens: memoryview
    logits: Floats
    hidden: Floats


class Replayer:
    """For steps in which every token has an output row. Recording raises NotReplayableError."""

    def __init__(self, model: CausalLM) -> None:
        self.model = model
        self.recordings: dict[int, tuple[Recording, Outputs]] = {}  # by the head's top k
        self._buffers: Buffers = {}

    def run(self, chunks: Sequence[Chunk], top_k: int, head: HeadInputs) -> Outputs:
        """The results have spare rows at their end, and are valid until the next call."""
        if top_k > 1:
            top_k = min(top_k + -top_k % TOP_K_STEP, self.model.lm_head.vocab_size)
        recording, outputs = self.recordings.get(top_k) or self.record(top_k)
        arrays = flat_arrays(chunks)
        recording.replay(len(arrays[0]), (*arrays, *head))
        return outputs

    @torch.inference_mode()
    def record(self, top_k: int) -> tuple[Recording, Outputs]:
        large, outputs = self._tape(MOST_REPLAYED_TOKENS, top_k, self._buffers)
        small, _ = self._tape(FEW_TOKENS, top_k, {})
        kind = Recording if all(call.name for call in large.calls) else CompiledRecording
        self.recordings[top_k] = kind(self.model.lm_head.kernels, large, small), outputs
        return self.recordings[top_k]

    def _tape(self, tokens: int, top_k: int, buffers: Buffers) -> tuple[TapedStep, Outputs]:
        model, tape = copy(self.model), Tape(buffers)
        head = model.lm_head
        zeros = torch.zeros(tokens, head.hidden_size)
        model.stack = _TapedStack(model.layers, model.stack.run_layer, tape, zeros)
        token_ids, layout, _ = flatten([Chunk([0], 0, [0, 0], 1)] * tokens)
        mask = torch.empty(tokens, words(head.vocab_size), dtype=torch.int32)
        settings = torch.tensor([Draw()] * tokens, dtype=torch.float64)
        inputs = mask, torch.empty_like(mask), settings, torch.empty(1, 4)
        with tape.record():
            hidden = model(token_ids, layout, ALL_ROWS)
            tape.next_layer()
            new_tokens, logits = head.sample(hidden, top_k, *inputs)
        step = TapedStep(tokens, (token_ids, *layout[:-1], *inputs), tape.calls)
        return step, Outputs(new_tokens.numpy().data, logits.numpy(), hidden.numpy())


class _TapedStack(LayerStack):
    def __init__(
        self, layers: Sequence[Layer], run_layer: Callable[..., Stream], tape: Tape, zeros: Tensor
    ) -> None:
        super().__init__(layers, run_layer)
        self.tape, self.zeros = tape, zeros

    def __call__(self, x: Tensor, layout: BatchLayout, rows: Tensor) -> Stream:
        residual = self.zeros
        for layer in self.layers:
            self.tape.next_layer()
            x, residual = self.run_layer(layer, x, residual, layout)
        self.tape.next_layer()
        return x, residual
