"""Memory for weights, caches and logits, which counts only once it is written."""

import ctypes
import math

import torch
from torch import Tensor

from corelm.configs.machine import MIB
from corelm.ops.runtime.pages import reserve_pages

MOST_HEAP_BYTES = 12 * MIB
LEAST_HUGE_BYTES_PER_NODE = 32 * MIB
numa_nodes = 1  # that pinned threads run on; threads.py sets it


def reserve(size: int, huge_bytes: int = 0) -> Tensor:
    return torch.frombuffer(reserve_pages(size, huge_bytes), dtype=torch.uint8)


def reserve_weight(size: int, used_bytes: int) -> Tensor:
    """A page lives on the NUMA node of the thread that first writes it, and threads pack the panels
    that they will read. A huge page of a small weight would hold several nodes' panels."""
    is_divided = numa_nodes > 1 and size < numa_nodes * LEAST_HUGE_BYTES_PER_NODE
    return reserve(size, 0 if is_divided else used_bytes)


def untouched(dtype: torch.dtype, *shape: int, huge_pages: bool = False) -> Tensor:
    """A tensor of reserved memory. Not a view: torch.compile would copy a view's base."""
    size = max(1, math.prod(shape) * dtype.itemsize)
    memory = reserve(size, size * huge_pages).untyped_storage()
    return torch.empty(0, dtype=dtype).set_(memory).resize_(shape)


def short_lived(*shape: int) -> Tensor:
    """In float32. A large one stays off the heap, which would keep many freed copies of it."""
    is_large = 4 * math.prod(shape) > MOST_HEAP_BYTES
    return untouched(torch.float32, *shape, huge_pages=True) if is_large else torch.empty(shape)


def release_freed_memory() -> None:
    """glibc would keep it for later."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
