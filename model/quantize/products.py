"""Calibration's large matrix products. On AMD's CPUs, torch's own take several times as long."""

from typing import Any

import torch
from torch import Tensor

from corelm.ops.formats.integer import IntegerWeight
from corelm.ops.formats.plain import PlainWeight
from corelm.ops.formats.rounding import mixed_signs
from corelm.ops.formats.weight import SLICE, Weight


def product(kernels: Any, x: Tensor, weight: Tensor) -> Tensor:
    """x @ weight.T. Some CPUs round x to the weight's dtype first."""
    out = torch.empty(len(x), len(weight))
    PlainWeight(weight).for_kernels(kernels).multiply(out, x, torch.empty(0))
    return out


def int8_product(kernels: Any, x: Tensor, weight: Tensor) -> Tensor:
    """The same in half the time, with each row of both rounded to 8 bits."""
    out, signs = torch.empty(len(x), len(weight)), mixed_signs(weight.shape[1])
    rounded = IntegerWeight(kernels, len(weight), 8, signs).for_kernels(kernels)
    kernels.quantize_weight(*rounded.operands, weight)
    rounded.multiply(out, x, torch.empty(0))
    return out


def table_product(x: Tensor, table: Weight) -> Tensor:
    """x @ table.T with no copy of the table. `native_product` keeps a small result between each two
    freed slices, and so can leave a hole in the heap for every one."""
    out = torch.empty(len(x), table.outputs)
    for ids in torch.arange(table.outputs).split(max(1, SLICE // table.inputs)):
        out[:, ids[0] : ids[-1] + 1] = x @ table.rows(ids).T
    return out
