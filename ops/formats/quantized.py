"""A weight matrix in 8 or 4 bits. csrc/quantized/quantized.h describes its tensors."""

import math
from typing import Any

import torch
from torch import Tensor

from corelm.ops.formats.plain import SLICE, Weight
from corelm.ops.formats.rounding import (
    CHUNK,
    HADAMARD,
    ROTATION,
    check_rounding,
    rotate,
    to_steps,
    weight_balance,
)
from corelm.ops.runtime.memory import reserve_weight

PANEL, STREAMS = 32, 4
MOST_ERROR = {8: 0.02, 4: 0.18}  # twice what rounding to so many bits costs


class QuantizedWeight(Weight):
    """Its product rounds x to int8 too. Both forms read the same bytes."""

    def __init__(self, kernels: Any, weight: Tensor, bits: int, input_sizes: Tensor | None) -> None:
        self.kernels, self.bits = kernels, bits
        self.outputs, self.inputs = _, inputs = weight.shape
        self.balance = weight_balance(weight, input_sizes)
        panels, blocks = math.ceil(self.outputs / PANEL), math.ceil(inputs / ROTATION)
        self._stream_bytes = panels * PANEL * blocks * ROTATION * bits // 8 // STREAMS
        size = STREAMS * kernels.stream_stride(self._stream_bytes)
        self.codes = reserve_weight(size, size).view(STREAMS, -1)
        groups = (panels, blocks, PANEL, 4) if bits == 4 else (0,)
        self.groups = torch.empty(groups, dtype=torch.uint8)
        self.scales = torch.empty(panels, math.ceil(inputs / CHUNK), PANEL)
        tensors = self.codes, self.groups, self.scales, self.balance
        kernels.quantize_weight(*tensors, weight.contiguous())
        check_rounding(self, weight, self.balance, MOST_ERROR[bits])

    def multiply(self, out: Tensor, x: Tensor, bias: Tensor) -> None:
        self.kernels.integer_linear(
            out, x, self.codes, self.groups, self.scales, self.balance, bias
        )

    def native_product(self, x: Tensor) -> Tensor:
        chunks = [to_steps(part, 127, True) for part in rotate(x * self.balance).split(CHUNK, 1)]
        rounded = torch.cat([whole * step for whole, step in chunks], dim=1)
        count = max(1, SLICE // rounded.shape[1] // PANEL)
        parts = []
        for first in range(0, len(self.scales), count):
            whole, scales = self._read(slice(first, first + count), slice(None))
            parts.append(rounded @ (whole * scales).flatten(2).flatten(0, 1).T)
        return torch.cat(parts, dim=1)[:, : self.outputs]

    def rows(self, ids: Tensor) -> Tensor:
        whole, scales = self._read(ids[:, None] // PANEL, ids[:, None] % PANEL)
        # Sums of small whole numbers are exact, so their order cannot matter.
        return (whole @ HADAMARD * scales).flatten(1)[:, : len(self.balance)] * self.balance

    def _read(self, panels: slice | Tensor, columns: slice | Tensor) -> tuple[Tensor, Tensor]:
        """Rotated weights as whole numbers [panels, columns, blocks, ROTATION], and scales."""
        codes = self.codes[:, : self._stream_bytes].view(STREAMS, len(self.scales), -1, PANEL, 4)
        codes = codes.permute(1, 3, 2, 0, 4)[panels, columns]
        if self.bits == 4:
            grids = self.groups.transpose(1, 2)[panels, columns].flatten(2)
            nibbles = torch.cat([codes & 15, codes >> 4], dim=-1).flatten(3)
            codes = grids[..., 1::2, None] + grids[..., 0::2, None] * nibbles
        whole = codes.flatten(2).unflatten(2, (-1, ROTATION)) - 128.0
        scales = self.scales.transpose(1, 2)[panels, columns]
        return whole, scales.repeat_interleave(CHUNK // ROTATION, 2)[..., : whole.shape[2], None]
