"""A step's work as integers, and its translation into tensors."""

from array import array
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import accumulate
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from corelm.ops.layout import BatchLayout
from corelm.ops.runtime.recording import as_tensor


class Slots(NamedTuple):
    """The slots that a chunk reads its recurrent state from and writes it to, if it has one."""

    source: int = 0
    target: int = 0
    snapshots: Mapping[int, int] = {}  # by the number of tokens that the state has seen


class Chunk(NamedTuple):
    """Consecutive tokens of one sequence."""

    token_ids: Sequence[int]
    start: int  # the first one's position
    blocks: Sequence[int]
    wanted: int  # how many of the last ones need their hidden state
    slots: Slots = Slots()
    text_length: int = 0  # the sequence's length, if it has known tokens after these


def flatten(chunks: Sequence[Chunk]) -> tuple[Tensor, BatchLayout, Tensor]:
    """The model's arguments: token ids, their layout, and the rows wanted."""
    token_ids, *layout = map(as_tensor, flat_arrays(chunks))
    ends = accumulate(len(chunk.token_ids) for chunk in chunks)
    rows = [
        row
        for chunk, end in zip(chunks, ends, strict=True)
        for row in range(end - chunk.wanted, end)
    ]
    return token_ids, BatchLayout(*layout), torch.tensor(rows, dtype=torch.int32)


def flat_arrays(chunks: Sequence[Chunk]) -> list[memoryview]:
    """Token ids, and the fields of BatchLayout."""
    token_ids: list[int] = []
    positions: list[int] = []
    tables: list[int] = []
    slots: list[int] = []
    snapshots: list[int] = []
    lengths: list[int] = []
    starts, width = [0], max(len(chunk.blocks) for chunk in chunks)
    for own_ids, start, blocks, _, own_slots, text_length in chunks:
        snapshots += [-1] * len(own_ids)
        for seen, slot in own_slots.snapshots.items():
            if seen <= start + len(own_ids):  # a grammar may have cut a draft short
                snapshots[len(token_ids) + seen - start - 1] = slot
        token_ids += own_ids
        positions += range(start, start + len(own_ids))
        lengths += [max(text_length, start + len(own_ids))] * len(own_ids)
        starts.append(len(token_ids))
        tables += [*blocks, *[0] * (width - len(blocks))]
        slots += own_slots.source, own_slots.target
    parts = token_ids, positions, starts, tables, slots, snapshots, lengths
    return [*map(partial(as_array, "i"), parts, (0, 0, 0, width, 2, 0, 0))]


def as_array(kind: Literal["i", "d"], values: Sequence[Any], columns: int = 0) -> memoryview:
    """A vector or a matrix. With cold caches, a tensor takes several times as long to make."""
    view: Any = memoryview(array(kind, values))
    return view.cast("B").cast(kind, (len(values) // columns, columns)) if columns else view
