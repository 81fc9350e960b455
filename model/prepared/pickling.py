"""Turns a value into buffers and back: its pickle, then the bytes of each tensor in it."""

import io
import mmap
import pickle
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from corelm.ops.formats.weight import KernelWeight
from corelm.ops.runtime import memory
from corelm.ops.runtime.kernels import Kernels, load_kernels


def to_buffers(value: Any) -> list[memoryview]:
    """No tensor is copied."""
    pickler = _Pickler(file := io.BytesIO())
    pickler.dump(value)
    flat = (tensor.contiguous().view(-1).view(torch.uint8) for tensor in pickler.tensors)
    return [file.getbuffer(), *(tensor.numpy().data for tensor in flat)]


def from_buffers(buffers: list[mmap.mmap], stored: Sequence[int]) -> Any:
    """It takes the buffers over. Only their `stored` bytes have been written."""
    return _Unpickler(buffers, stored).load()


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.tensors: dict[Tensor, int] = {}
        self._streams: dict[Tensor, int] = {}

    def persistent_id(self, value: Any) -> Any:
        if isinstance(value, KernelWeight):
            self._streams[value.operands[0]] = value.streams
        elif isinstance(value, Tensor):
            index = self.tensors.setdefault(value, 1 + len(self.tensors))
            return index, value.dtype, tuple(value.shape), self._streams.get(value, 1)
        elif isinstance(value, Kernels):
            return [value.level, value is not load_kernels(value.level, False)]
        return None


class _Unpickler(pickle.Unpickler):
    def __init__(self, buffers: list[mmap.mmap], stored: Sequence[int]) -> None:
        super().__init__(buffers[0])
        self._buffers, self._stored = dict(enumerate(buffers)), stored
        self._tensors: dict[int, Tensor] = {}
        buffers.clear()

    def persistent_load(self, reference: Any) -> Any:
        if isinstance(reference, list):
            return load_kernels(*reference)
        index, dtype, shape, streams = reference
        if index not in self._tensors:
            data = torch.frombuffer(self._buffers.pop(index), dtype=torch.uint8)
            if memory.numa_nodes > 1:
                data = _spread_over_nodes(data, self._stored[index], streams)
            tensor = torch.empty(0, dtype=dtype).set_(data.untyped_storage())
            self._tensors[index] = tensor.resize_(shape)
        return self._tensors[index]


def _spread_over_nodes(data: Tensor, used: int, streams: int) -> Tensor:
    """One thread has read it. In this copy, each thread first writes the part that it will read."""
    spread = memory.reserve_weight(len(data), used)
    for target, part in zip(spread[:used].chunk(streams), data[:used].chunk(streams), strict=True):
        target.copy_(part)
    return spread
