"""Loads the C++ kernels and helpers, which register themselves as csrc/registry.h describes."""

from functools import cache
from importlib import import_module
from types import SimpleNamespace
from typing import Any

import torch

from corelm.ops.runtime.memory import short_lived
from corelm.ops.runtime.opaque_ops import opaque_op
from corelm.ops.runtime.tape import taped, taped_allocator


class Kernels(SimpleNamespace):
    """The kernels and helpers of the instruction set `level`."""


@cache
def load_kernels(isa: str, compiled: bool) -> Any:
    """The kernels of one instruction set: direct calls, or opaque ops for torch.compile.

    `empty(*shape)` makes a tensor for a kernel to fill, and `empty_logits` a large one.
    """
    module = import_module(f"corelm._kernels_{isa}")
    kernels = Kernels(**vars(module), level=isa)
    kernels.empty = torch.empty if compiled else taped_allocator(torch.empty)
    kernels.empty_logits = taped_allocator(short_lived)
    for name, types in module.signatures.items():
        kernel = taped(getattr(module, name), name)
        setattr(kernels, name, opaque_op(isa, name, types, kernel) if compiled else kernel)
    return kernels
