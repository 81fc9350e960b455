"""Calibration's large matrix products. On AMD's CPUs, torch's own take several times as long."""

from typing import Any

import torch
from torch import Tensor

from corelm.ops.formats.plain import PlainWeight


def product(kernels: Any, x: Tensor, weight: Tensor) -> Tensor:
    """x @ weight.T. Some CPUs round x to the weight's dtype first."""
    out = torch.empty(len(x), len(weight))
    PlainWeight(weight).for_kernels(kernels).multiply(out, x, torch.empty(0))
    return out
