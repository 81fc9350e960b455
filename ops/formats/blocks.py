"""A weight in blocks as others quantized it, kept exactly: GGUF's types, and AWQ's and GPTQ's."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import gguf
import torch
from torch import Tensor
from torch.nn.functional import pad

from corelm.ops.formats.rounding import to_steps
from corelm.ops.formats.weight import SLICE, KernelWeight, Layout, Weight, slices
from corelm.ops.runtime.memory import reserve_weight

LAYOUT = Layout("block_linear", "block_experts", "block_rows")
GROUP, STREAMS = 32, 4
ALL_ROWS = slice(None)
IN_ORDER = torch.empty(0, dtype=torch.int32)
Type = gguf.GGMLQuantizationType
# Those that have kernels (csrc/blocks/types.h). Our own types are numbered 1000 * bits + inputs.
GGUF_TYPES = {
    Type.Q4_0,
    Type.Q4_1,
    Type.Q5_0,
    Type.Q5_1,
    Type.Q8_0,
    Type.Q4_K,
    Type.Q5_K,
    Type.Q6_K,
}
GGUF_TYPES |= {Type.IQ4_NL, Type.IQ4_XS, Type.MXFP4}

# Added to a type's number: the same blocks with their lower bits at half their range.
UPPER_BITS = 100
# For those types: a block's bytes, the run that holds the lower bits, their mask, and that half.
LOWER_BITS = {Type.Q6_K: (210, slice(128), 0x33, 0x22), Type.Q8_0: (34, slice(2, 34), 0x0F, 0x08)}


class Blocks(NamedTuple):
    """Rows of one type. A row's last block may reach past the matrix's inputs."""

    type: int
    data: Tensor  # uint8 [outputs, bytes]

    def restore(self, rows: Tensor | slice = ALL_ROWS) -> Tensor:
        data, (bits, inputs) = self.data[rows], divmod(self.type, 1000)
        if self.type - UPPER_BITS in LOWER_BITS:
            return Blocks(self.type - UPPER_BITS, _centred(self.type - UPPER_BITS, data)).restore()
        if not bits:
            return torch.from_numpy(gguf.dequantize(data.numpy(), Type(self.type)))
        blocks = data.unflatten(1, (-1, 4 + inputs * bits // 8))
        words, codes = blocks[..., :4].contiguous().view(torch.int32), blocks[..., 4:]
        if bits == 4:
            pairs = codes.unflatten(2, (-1, GROUP // 2))
            codes = torch.cat([pairs & 15, pairs >> 4], dim=3).flatten(2)
        return ((codes - (words & 255)) * (words & ~255).view(torch.float32)).flatten(1)


class BlockWeight(Weight):
    """Its `parts` are stacked. Their column j meets input order[j], if there is an order.

    The product rounds each 32 inputs to int8, with a scale of their own.
    """

    def __init__(self, parts: Sequence[Blocks], inputs: int, order: Tensor = IN_ORDER) -> None:
        self.parts, self.order = [*parts], order.int()
        self.outputs, self.inputs = sum(len(part.data) for part in parts), inputs

    def native_product(self, x: Tensor) -> Tensor:
        x = round_inputs(x[:, self.order] if len(self.order) else x)
        count = max(1, SLICE // self.inputs)
        products = [
            x @ part.restore(slice(first, first + count))[:, : self.inputs].T
            for part in self.parts
            for first in range(0, len(part.data), count)
        ]
        return torch.cat(products, dim=1)

    def rows(self, ids: Tensor) -> Tensor:
        rows, first = torch.empty(len(ids), self.inputs), 0
        for part in self.parts:
            if (is_own := (ids >= first) & (ids < first + len(part.data))).any():
                rows[is_own] = part.restore(ids[is_own] - first)[:, : self.inputs]
            first += len(part.data)
        return rows[:, self.order.argsort()] if len(self.order) else rows

    def for_kernels(self, kernels: Any) -> KernelWeight:
        """csrc/blocks/layout.h has the layout."""
        sizes = [(part.type, len(part.data), self.inputs) for part in self.parts]
        segments = torch.tensor(sizes, dtype=torch.int32)
        code_bytes = STREAMS * kernels.block_stream_bytes(segments)
        codes = reserve_weight(code_bytes, code_bytes).view(STREAMS, -1)
        side = reserve_weight(side_bytes := kernels.block_side_bytes(segments), side_bytes)
        for index, part in enumerate(self.parts):
            kernels.pack_blocks(codes, side, segments, index, part.data.contiguous())
        operands = codes, side, segments, self.order
        return KernelWeight(kernels, LAYOUT, self.outputs, self.inputs, operands, STREAMS)


def round_inputs(x: Tensor) -> Tensor:
    padded = pad(x, (0, -x.shape[1] % GROUP))
    whole, steps = to_steps(padded.unflatten(1, (padded.shape[1] // GROUP, GROUP)), 127)
    return (whole * steps).flatten(1)[:, : x.shape[1]]


def _centred(kind: int, data: Tensor) -> Tensor:
    size, run, mask, half = LOWER_BITS[Type(kind)]
    blocks = data.unflatten(1, (-1, size)).clone()
    blocks[..., run] = blocks[..., run] & (255 - mask) | half
    return blocks.flatten(1)


def zero_point_blocks(
    codes: Tensor, scales: Tensor, zeros: Tensor, bits: int, group: int
) -> Blocks:
    """weight = scale * (code - zero), with a scale and a zero for each `group` of a row's inputs.

    Codes are uint8 [outputs, inputs] of 4 or 8 bits, and zeros are from 0 to 255. A group is a
    multiple of 32 inputs, or a whole row. A scale keeps 16 bits: all of a float16 or bfloat16.
    """
    outputs, inputs = codes.shape
    size = 128 if group % 128 == 0 or group >= inputs else GROUP
    assert group % size == 0 or group >= inputs
    owners = torch.arange(math.ceil(inputs / size)) * size // group
    words = (scales.float().view(torch.int32) + 128) & ~255 | zeros.int()
    codes = pad(codes, (0, -inputs % size)).view(outputs, -1, size)
    if bits == 4:
        low, high = codes.unflatten(2, (-1, 2, GROUP // 2)).unbind(3)
        codes = (low | high << 4).flatten(2)
    heads = words[:, owners].contiguous().view(torch.uint8).view(outputs, -1, 4)
    return Blocks(1000 * bits + size, torch.cat([heads, codes], dim=2).flatten(1))


def round_to_bytes(matrix: Tensor) -> Blocks:
    """In Q8_0, for a type that has no kernel."""
    parts = []
    for rows in slices(matrix):
        groups = pad(rows.float(), (0, -rows.shape[1] % GROUP)).unflatten(1, (-1, GROUP))
        # Rounded up, so that no code passes 127 even where float16 is coarse.
        scales = (groups.abs().amax(dim=2, keepdim=True) / 127 * (1 + 2**-10) + 2**-24).half()
        codes = (groups / scales).round().nan_to_num(0).to(torch.int8)
        parts.append(torch.cat([scales.view(torch.uint8), codes.view(torch.uint8)], 2).flatten(1))
    return Blocks(Type.Q8_0, torch.cat(parts))
