"""A model's caches as pools of slots, each slot of which goes into one file."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from corelm.model.layers import CausalLM
from corelm.ops.attention import PagedAttention
from corelm.ops.layer import Layer, StateSpec
from corelm.server.engine.disk.names import hash_of
from corelm.server.engine.schedule.blocks import BlockPool
from corelm.server.engine.schedule.recurrent import RecurrentScheduler
from corelm.server.engine.schedule.scheduler import Scheduler
from corelm.server.engine.schedule.states import SlotPool
from corelm.server.engine.schedule.windows import WindowedScheduler

Bytes = NDArray[np.uint8]
STREAMS_PER_HEAD = 4  # in the kernels' layout (csrc/attention/kv_cache.h)


class Tier:
    """A pool, and the layers whose caches it divides."""

    def __init__(self, pool: BlockPool, layers: Sequence[Layer]) -> None:
        self.pool = pool
        self._parts = [part for layer in layers for part in _by_slot(layer)]
        self.slot_bytes = sum(part[:, 0].size for part in self._parts)
        self._kind = hash_of(isinstance(self, SideTier), [layer.path for layer in layers])

    def file_name(self, prefix: bytes) -> str:
        return f"{prefix.hex()}-{self._kind[:4].hex()}"

    def gather(self, slot: int) -> Bytes:
        content = np.empty((1, self.slot_bytes), np.uint8)
        for part, pieces in self._pieces(content):
            pieces[:, 0] = part[:, slot]
        return content.ravel()

    def scatter(self, slots: Sequence[int], contents: Bytes) -> None:
        for part, pieces in self._pieces(contents):
            part[:, slots] = pieces

    def _pieces(self, contents: Bytes) -> Iterator[tuple[Bytes, Bytes]]:
        """Each part, and its view in `contents`, which has a row for each of some slots."""
        start = 0
        for part in self._parts:
            pieces = contents[:, start : (start := start + part[:, 0].size)]
            yield part, pieces.reshape(len(contents), len(part), -1).swapaxes(0, 1)


class SideTier(Tier):
    """Recurrent states, or the blocks of sliding windows. To go on after n blocks, a sequence needs
    only the slots of the last `reach(n)` of them."""

    pool: SlotPool

    def __init__(self, pool: SlotPool, layers: list[Layer], reach: Callable[[int], int]) -> None:
        super().__init__(pool, layers)
        self.reach = reach


def find_tiers(model: CausalLM, scheduler: Scheduler[Any]) -> tuple[Tier, SideTier | None]:
    layers, side = [layer for layer in model.walk() if layer.cache_spec], None
    apart = [
        layer
        for layer in layers
        if isinstance(layer.cache_spec, StateSpec) or len(layer.cache.window_table)
    ]
    if isinstance(scheduler, RecurrentScheduler):
        side = SideTier(scheduler.states.slots, apart, lambda _: 1)
    elif isinstance(scheduler, WindowedScheduler):
        side = SideTier(scheduler.window_pool, apart, scheduler.blocks_in_window)
    return Tier(scheduler.pool, [layer for layer in layers if layer not in apart]), side


def _by_slot(layer: Layer) -> list[Bytes]:
    """Its cache's memory, as [streams, slots, bytes]."""
    if not isinstance(layer, PagedAttention):
        return [_view(layer.cache, 1, len(layer.cache))]
    data, scales = layer.cache.data, layer.cache.scales
    blocks, heads = data.shape[:2]
    parts = [_view(data, STREAMS_PER_HEAD * heads if layer.uses_kernel else 1, blocks)]
    return [*parts, _view(scales, 2 * heads, blocks)] if len(scales) else parts


def _view(tensor: Tensor, streams: int, slots: int) -> Bytes:
    return tensor.view(torch.uint8).view(streams, slots, -1).numpy()
