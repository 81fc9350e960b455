"""A weight matrix as 4-bit or 5-bit codes into a table of levels. docs/format.md specifies it."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from corelm.ops.formats.rounding import CHUNK, ROTATION, input_parts, restore_rows, rotate
from corelm.ops.formats.weight import SLICE, KernelWeight, Layout, Weight
from corelm.ops.runtime.memory import reserve_weight

PANEL = 32
LAYOUT = Layout("codebook_linear", "codebook_experts")
MOST_LANE_SUM = 1006  # csrc/codebook/codebook.h derives it


class Codes(NamedTuple):
    """As it is stored. `padded` is the number of inputs, rounded up to a multiple of 64."""

    nibbles: Tensor  # uint8 [outputs, padded / 2]
    fifth_bits: Tensor  # uint8 [outputs, padded / 8], or [outputs, 0] with 16 levels
    scales: Tensor  # bfloat16 [outputs, chunks]
    levels: Tensor  # int8 [16 or 32], from -32 to 31
    balance: Tensor  # float32 [inputs]

    def select(self, rows: Tensor | slice) -> "Codes":
        return self._replace(
            nibbles=self.nibbles[rows], fifth_bits=self.fifth_bits[rows], scales=self.scales[rows]
        )

    def rotated_levels(self) -> Tensor:
        """Each weight's level, [outputs, padded]."""
        codes = unpack_plane(self.nibbles, 4)
        if self.fifth_bits.shape[1]:
            codes |= unpack_plane(self.fifth_bits, 1) << 4
        return self.levels.float().index_select(0, codes.flatten().int()).view(codes.shape)

    def restore(self, levels: Tensor) -> Tensor:
        return restore_rows(levels, self.scales, self.balance)


class CodebookWeight(Weight):
    """Its native form reads the codes as they are stored."""

    def __init__(self, codes: Codes) -> None:
        self.codes = codes
        self.outputs, self.inputs = len(codes.nibbles), len(codes.balance)

    def native_product(self, x: Tensor) -> Tensor:
        chunks = quantize_input(x, self.codes.balance)
        out, count = x.new_zeros(len(x), self.outputs), max(1, SLICE // self.inputs)
        for first in range(0, self.outputs, count):
            part = self.codes.select(slice(first, first + count))
            levels, scales = part.rotated_levels().split(CHUNK, 1), part.scales.T.float()
            terms = [
                x @ w.T * (s * step) for (x, step), w, s in zip(chunks, levels, scales, strict=True)
            ]
            parts = input_parts(self.outputs, self.inputs)
            out[:, first : first + count] = sum(sum(terms[part]) for part in parts)
        return out

    def rows(self, ids: Tensor) -> Tensor:
        codes = self.codes.select(ids)
        return codes.restore(codes.rotated_levels())

    def for_kernels(self, kernels: Any) -> KernelWeight:
        """csrc/codebook/codebook.h has the layout."""
        nibbles, fifth_bits, scales, levels, balance = self.codes
        count, streams = math.ceil(self.outputs / PANEL), int(math.log2(len(levels)))
        size = streams * kernels.stream_stride(count * PANEL * nibbles.shape[1] // 4)
        panels = reserve_weight(size, size).view(streams, -1)
        kernels.codes_to_panels(panels, nibbles, fifth_bits)
        scales = pad(scales, (0, 0, 0, -self.outputs % PANEL)).view(count, PANEL, -1)
        operands = panels, scales.transpose(1, 2).contiguous(), levels, balance
        return KernelWeight(kernels, LAYOUT, self.outputs, self.inputs, operands, streams)


def quantize_input(x: Tensor, balance: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Each chunk of the rotated rows as whole numbers up to 127, and their steps [rows, 1].

    A step is also coarse enough that kernels can add up 32 products in 16 bits.
    """
    chunks = []
    for part in rotate(x * balance).split(CHUNK, 1):
        largest = part.abs().amax(dim=1, keepdim=True)
        finest = largest / torch.tensor([127]) + 1e-30
        sizes = (part * finest.reciprocal()).round().abs()
        lane_sums = sizes.unflatten(1, (-1, ROTATION // 4, 2, 2)).sum(dim=(2, 4)).flatten(1)
        excess = (lane_sums.amax(dim=1, keepdim=True) + 16) / torch.tensor([MOST_LANE_SUM])
        step = finest * excess.clamp(min=1)
        chunks.append(((part * step.reciprocal()).round(), step + largest * 0))
    return chunks


def pack_plane(values: Tensor, bits: int) -> Tensor:
    """From uint8 [rows, padded]. In each 4 bytes, field f of byte j is that of value 4 f + j."""
    fields = values.view(torch.int32).unflatten(1, (-1, 8 // bits)).unbind(2)
    words = fields[0].clone(memory_format=torch.contiguous_format)
    for index, field in enumerate(fields[1:], 1):
        words |= field << index * bits
    return words.view(torch.uint8)


def unpack_plane(plane: Tensor, bits: int) -> Tensor:
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8)[:, None]
    return (plane.unflatten(1, (-1, 1, 4)) >> shifts & (1 << bits) - 1).flatten(1)
