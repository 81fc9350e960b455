"""A step's work as integers, and its translation into tensors."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from corelm.ops.layout import BatchLayout


class Slots(NamedTuple):
    """Where a chunk finds and leaves its recurrent state, in a model that has one."""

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


def flatten(chunks: Sequence[Chunk]) -> tuple[Tensor, BatchLayout, Tensor]:
    """The model's arguments: token ids, their layout, and the rows wanted."""
    token_ids: list[int] = []
    positions: list[int] = []
    rows: list[int] = []
    starts = [0]
    tables = np.zeros((len(chunks), max(len(chunk.blocks) for chunk in chunks)), np.int32)
    snapshots = np.full(sum(len(chunk.token_ids) for chunk in chunks), -1, np.int32)
    for chunk, table in zip(chunks, tables, strict=True):
        for seen, slot in chunk.slots.snapshots.items():
            snapshots[len(token_ids) + seen - chunk.start - 1] = slot
        token_ids += chunk.token_ids
        positions += range(chunk.start, chunk.start + len(chunk.token_ids))
        rows += range(len(token_ids) - chunk.wanted, len(token_ids))
        starts.append(len(token_ids))
        table[: len(chunk.blocks)] = chunk.blocks
    slots = [(chunk.slots.source, chunk.slots.target) for chunk in chunks]
    parts: list[ArrayLike] = [positions, starts, tables, slots, snapshots]
    return _tensor(token_ids), BatchLayout(*map(_tensor, parts)), _tensor(rows)


def _tensor(values: ArrayLike) -> Tensor:
    return torch.from_numpy(np.asarray(values, np.int32))
