"""Carries texts through a model one layer at a time."""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from copy import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor

from corelm.configs.engine import BLOCK_SIZE
from corelm.model.layers import CausalLM, LayerStack, Stream
from corelm.model.load.memory import CachePlan
from corelm.model.run.batch import Chunk, Slots, flatten
from corelm.ops.attention_variants import ReusingAttention, SharingAttention
from corelm.ops.custom_op import intercept_ops
from corelm.ops.formats.kv_cache import KVCache
from corelm.ops.layer import Layer
from corelm.ops.layout import BatchLayout

Texts = Sequence[Sequence[int]]
BATCH_TOKENS = 1024
LOGIT_ROWS = 32  # whole rows of logits are large


def cache_for(texts: Texts) -> CachePlan:
    """Room for one batch."""
    longest = max(map(len, texts))
    sequences = max(1, BATCH_TOKENS // longest)
    return CachePlan(sequences * math.ceil(longest / BLOCK_SIZE), sequences, longest)


class _GivenStream(LayerStack):
    """Stands in for a model's layers, to run only what comes before and after them."""

    def __init__(self, output: Tensor | None = None) -> None:
        self.output, self.layers = output, []

    def __call__(self, x: Tensor, layout: BatchLayout, rows: Tensor) -> Stream:
        self.input, self.layout = x, layout
        output = x if self.output is None else self.output
        return output[rows], torch.zeros_like(output[rows])


class TextStream:
    """The residual stream of some texts, starting from the model's embeddings."""

    def __init__(self, model: CausalLM, texts: Texts, cache: CachePlan) -> None:
        self.batches: list[tuple[Tensor, BatchLayout, Tensor]] = []
        self.streams: list[Tensor] = []
        self._layouts: list[BatchLayout] = []  # as the model hands them to its layers
        self._shared: dict[tuple[int, KVCache], list[Tensor]] = {}  # copies, for each batch
        each = cache.blocks // cache.slots
        for first in range(0, len(texts), cache.slots):
            chunks = [
                Chunk(text, 0, range(i * each, (i + 1) * each), len(text), Slots(i, i))
                for i, text in enumerate(texts[first : first + cache.slots])
            ]
            self.batches.append(flatten(chunks))
            model.stack = given = _GivenStream()
            model(*self.batches[-1])
            self.streams.append(given.input)
            self._layouts.append(given.layout)

    def advance(self, layer: Layer, observer: Callable[..., Any] | None = None) -> None:
        """Every call `op(*args)` becomes `observer(positions, op, *args)`.

        Batches take turns at a cache, so one that later layers read is copied and put back.
        """
        read = [op.cache for op in layer.walk() if isinstance(op, ReusingAttention)]
        written = [op.cache for op in layer.walk() if isinstance(op, SharingAttention)]
        for batch, (stream, layout) in enumerate(zip(self.streams, self._layouts, strict=True)):
            for cache in read:
                data, scales = self._shared[batch, cache]
                cache.data.copy_(data)
                cache.scales.copy_(scales)
            with intercept_ops(partial(observer, layout.positions)) if observer else nullcontext():
                x, residual = layer(stream, torch.zeros_like(stream), layout)
            torch.add(x, residual, out=stream)
            self._shared |= {
                (batch, own): [own.data.clone(), own.scales.clone()] for own in written
            }

    def branch(self) -> "TextStream":
        """A copy that goes its own way."""
        branch = copy(self)
        branch.streams, branch._shared = [x.clone() for x in self.streams], dict(self._shared)
        return branch

    def magnify(self, exact: "TextStream", factor: float) -> None:
        """Multiplies its difference from `exact`, also in the caches that later layers read."""
        for stream, origin in zip(self.streams, exact.streams, strict=True):
            stream.lerp_(origin, 1 - factor)
        for key, (data, scales) in self._shared.items():
            if data is not (origin := exact._shared[key][0]):
                self._shared[key] = [data.lerp(origin, 1 - factor), scales]

    def hidden_states(self, model: CausalLM) -> list[Tensor]:
        """For the head, a few rows at a time. They take the place of the finished stream."""
        for stream, batch in zip(self.streams, self.batches, strict=True):
            model.stack = _GivenStream(stream)
            stream.copy_(model(*batch))
        return [rows for stream in self.streams for rows in stream.split(LOGIT_ROWS)]
