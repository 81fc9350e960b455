"""The door to C++. csrc/kernels.h declares what lies behind it."""

from functools import cache
from importlib import import_module
from types import SimpleNamespace
from typing import Any

import torch

from corelm.ops.runtime.tape import taped, taped_allocator

# The kernels that a decoder layer calls. `!` marks an argument that the kernel writes to.
SCHEMAS = {
    "rms_norm": "(Tensor(a!) out, Tensor x, Tensor weight, float eps)",
    "add_rms_norm": (
        "(Tensor(a!) out, Tensor(b!) sum, Tensor x, Tensor residual, Tensor weight, float eps)"
    ),
    "rms_norm_gated": (
        "(Tensor(a!) out, Tensor x, Tensor gate, Tensor weight, float eps, int group_size,"
        " bool norm_before_gate)"
    ),
    "rotary_embedding": (
        "(Tensor(a!) out, Tensor x, Tensor positions, Tensor cos_sin, int head_size, bool neox)"
    ),
    "silu_and_mul": "(Tensor(a!) out, Tensor x)",
    "sigmoid_and_mul": "(Tensor(a!) out, Tensor x, Tensor gate)",
    "linear": "(Tensor(a!) out, Tensor x, Tensor packed, Tensor bias)",
    "integer_linear": (
        "(Tensor(a!) out, Tensor x, Tensor codes, Tensor groups, Tensor scales, Tensor balance,"
        " Tensor bias)"
    ),
    "paged_attention": (
        "(Tensor(a!) out, Tensor(b!) cache, Tensor(c!) scales, Tensor balance, Tensor query,"
        " Tensor key, Tensor value, Tensor positions, Tensor starts, Tensor block_tables,"
        " float scale)"
    ),
    "causal_conv1d": (
        "(Tensor(a!) out, Tensor(b!) states, Tensor x, Tensor weight, Tensor positions,"
        " Tensor starts, Tensor slots, Tensor snapshots)"
    ),
    "gated_delta_rule": (
        "(Tensor(a!) out, Tensor(b!) states, Tensor query, Tensor key, Tensor value, Tensor a,"
        " Tensor b, Tensor rates, Tensor dt_bias, Tensor positions, Tensor starts, Tensor slots,"
        " Tensor snapshots)"
    ),
}


@cache
def load_kernels(isa: str, compiled: bool) -> Any:
    """The kernels of one instruction set: direct calls, or opaque ops for torch.compile.

    `empty(*shape)` makes a tensor for a kernel to fill.
    """
    module = import_module(f"corelm._kernels_{isa}")
    kernels = SimpleNamespace(**vars(module))
    kernels.empty = torch.empty if compiled else taped_allocator(torch.empty)
    for name, schema in SCHEMAS.items():
        kernel = taped(getattr(module, name))
        if compiled:
            torch.library.define(f"corelm_{isa}::{name}", f"{schema} -> ()")
            torch.library.impl(f"corelm_{isa}::{name}", "cpu", kernel)
            kernel = getattr(getattr(torch.ops, f"corelm_{isa}"), name).default
        setattr(kernels, name, kernel)
    return kernels
