"""Loads the C++ kernels and helpers, which register themselves as csrc/registry.h describes."""

from functools import cache
from importlib import import_module
from types import SimpleNamespace
from typing import Any

import torch

from corelm.ops.runtime.memory import short_lived
from corelm.ops.runtime.tape import taped, taped_allocator


class Kernels(SimpleNamespace):
    """The kernels and helpers of the instruction set `level`."""


def torch_schema(types: list[str]) -> str:
    """A kernel's torch.library schema. `Tensor(a0!)` marks an argument that it writes to."""
    parameters = (
        f"Tensor(a{i}!) arg{i}" if kind == "Output" else f"{kind} arg{i}"
        for i, kind in enumerate(types)
    )
    return f"({', '.join(parameters)}) -> ()"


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
        if compiled:
            torch.library.define(f"corelm_{isa}::{name}", torch_schema(types))
            torch.library.impl(f"corelm_{isa}::{name}", "cpu", kernel)
            kernel = getattr(getattr(torch.ops, f"corelm_{isa}"), name).default
        setattr(kernels, name, kernel)
    return kernels
