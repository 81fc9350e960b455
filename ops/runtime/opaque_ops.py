"""Shows a kernel to torch.compile as an op that it cannot look into."""

from collections.abc import Callable
from typing import Any

import torch


def torch_schema(types: list[str]) -> str:
    """A kernel's torch.library schema. `Tensor(a0!)` marks an argument that it writes to."""
    parameters = (
        f"Tensor(a{i}!) arg{i}" if kind == "Output" else f"{kind} arg{i}"
        for i, kind in enumerate(types)
    )
    return f"({', '.join(parameters)}) -> ()"


def opaque_op(isa: str, name: str, types: list[str], kernel: Callable[..., None]) -> Any:
    torch.library.define(f"corelm_{isa}::{name}", torch_schema(types))
    torch.library.impl(f"corelm_{isa}::{name}", "cpu", kernel)
    return getattr(getattr(torch.ops, f"corelm_{isa}"), name).default
