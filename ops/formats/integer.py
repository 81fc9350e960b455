"""A weight matrix in 8 or 4 bits. csrc/quantized/quantized.h describes its tensors."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from corelm.ops.formats.rounding import (
    CHUNK,
    ROTATION,
    check_rounding,
    restore_rows,
    rotate,
    times_scales,
    to_steps,
    weight_balance,
)
from corelm.ops.formats.weight import SLICE, KernelWeight, Layout, Weight
from corelm.ops.runtime.memory import reserve_weight

PANEL, STREAMS = 32, 4
LAYOUT = Layout("integer_linear", "integer_experts")
MOST_ERROR = {8: 0.02, 4: 0.18}  # twice what rounding to so many bits costs


class Bytes(NamedTuple):
    """An 8-bit matrix as it is stored. docs/format.md specifies it."""

    bytes: Tensor  # uint8 [outputs, padded]
    scales: Tensor  # float32 [outputs, chunks]
    balance: Tensor  # float32 [inputs]

    def select(self, rows: slice) -> "Bytes":
        return self._replace(bytes=self.bytes[rows], scales=self.scales[rows])

    def restore(self) -> Tensor:
        return restore_rows(self.bytes - 128.0, self.scales, self.balance)


class IntegerWeight(Weight):
    """Its product rounds x to int8 too. Both forms read the same bytes."""

    def __init__(self, kernels: Any, outputs: int, bits: int, balance: Tensor) -> None:
        """Its codes and scales are still to be filled."""
        self.bits, self.balance = bits, balance
        self.outputs, self.inputs = outputs, len(balance)
        panels, blocks = math.ceil(outputs / PANEL), math.ceil(self.inputs / ROTATION)
        self._stream_bytes = panels * PANEL * blocks * ROTATION * bits // 8 // STREAMS
        size = STREAMS * kernels.stream_stride(self._stream_bytes)
        self.codes = reserve_weight(size, size).view(STREAMS, -1)
        groups = (panels, blocks, PANEL, 4) if bits == 4 else (0,)
        self.groups = torch.empty(groups, dtype=torch.uint8)
        self.scales = torch.empty(panels, math.ceil(self.inputs / CHUNK), PANEL)

    @classmethod
    def from_bytes(cls, kernels: Any, stored: Bytes) -> "IntegerWeight":
        weight = cls(kernels, len(stored.bytes), 8, stored.balance)
        codes, scales = (pad(x, (0, 0, 0, -len(x) % PANEL)) for x in (stored.bytes, stored.scales))
        weight.scales.mT.copy_(scales.view(weight.scales.mT.shape))
        # A stream at a time, so that each thread first writes the panels that it will read.
        target = weight._codes_by_row()
        for own, given in zip(target.unbind(3), codes.view(target.shape).unbind(3), strict=True):
            own.copy_(given)
        return weight

    def to_bytes(self) -> Bytes:
        """Only for 8 bits."""
        rows = self._codes_by_row().flatten(2).flatten(0, 1)
        return Bytes(rows, self.scales.mT.flatten(0, 1), self.balance).select(slice(self.outputs))

    def for_kernels(self, kernels: Any) -> KernelWeight:
        operands = self.codes, self.groups, self.scales, self.balance
        return KernelWeight(kernels, LAYOUT, self.outputs, self.inputs, operands, STREAMS)

    def native_product(self, x: Tensor) -> Tensor:
        chunks = [to_steps(part, 127, True) for part in rotate(x * self.balance).split(CHUNK, 1)]
        rounded = torch.cat([whole * step for whole, step in chunks], dim=1)
        count = max(1, SLICE // rounded.shape[1] // PANEL)
        parts = []
        for first in range(0, len(self.scales), count):
            whole, scales = self._read(slice(first, first + count), slice(None))
            parts.append(rounded @ times_scales(whole, scales).flatten(0, 1).T)
        return torch.cat(parts, dim=1)[:, : self.outputs]

    def rows(self, ids: Tensor) -> Tensor:
        whole, scales = self._read(ids[:, None] // PANEL, ids[:, None] % PANEL)
        return restore_rows(whole[:, 0], scales[:, 0], self.balance)

    def _codes_by_row(self) -> Tensor:
        """A view, [panels, columns, units, STREAMS, 4]."""
        codes = self.codes[:, : self._stream_bytes].view(STREAMS, len(self.scales), -1, PANEL, 4)
        return codes.permute(1, 3, 2, 0, 4)

    def _read(self, panels: slice | Tensor, columns: slice | Tensor) -> tuple[Tensor, Tensor]:
        """Rotated weights as whole numbers [panels, columns, padded], and their chunks' scales."""
        codes = self._codes_by_row()[panels, columns]
        if self.bits == 4:
            grids = self.groups.transpose(1, 2)[panels, columns].flatten(2)
            nibbles = torch.cat([codes & 15, codes >> 4], dim=-1).flatten(3)
            codes = grids[..., 1::2, None] + grids[..., 0::2, None] * nibbles
        return codes.flatten(2) - 128.0, self.scales.mT[panels, columns]


def round_to_integers(
    kernels: Any, weight: Tensor, bits: int, input_sizes: Tensor | None
) -> IntegerWeight:
    rounded = IntegerWeight(kernels, len(weight), bits, weight_balance(weight, input_sizes))
    kernels.quantize_weight(*rounded.for_kernels(kernels).operands, weight.contiguous())
    check_rounding(rounded, weight, rounded.balance, MOST_ERROR[bits])
    return rounded
