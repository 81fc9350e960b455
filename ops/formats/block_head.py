"""A vocabulary table in Q6_K or Q8_0, of which a step reads little more than the upper four bits.

The lower bits are added for the tokens that rescoring.py chooses, which then have the file's own
weights. So have the rows that an embedding reads.
"""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from corelm.configs.rescoring import Rescoring
from corelm.ops.formats.blocks import (
    LOWER_BITS,
    UPPER_BITS,
    Blocks,
    BlockWeight,
    Type,
    round_inputs,
)
from corelm.ops.formats.rescoring import chosen_tokens
from corelm.ops.formats.rounding import CHUNK
from corelm.ops.formats.weight import KernelWeight, Weight
from corelm.ops.runtime.memory import untouched

# Q8_0 is otherwise so exact that the usual margin would add an eighth to its KL.
EXTRA_MARGINS = {Type.Q8_0: 6.0}


def widened(rule: Rescoring, kind: int) -> Rescoring:
    return rule._replace(margin=rule.margin + EXTRA_MARGINS.get(Type(kind), 0))


def block_table(blocks: Blocks, inputs: int) -> Weight:
    return BlockHead(blocks, inputs) if blocks.type in LOWER_BITS else BlockWeight([blocks], inputs)


class BlockHead(Weight):
    rescores = True

    def __init__(self, blocks: Blocks, inputs: int) -> None:
        self.whole = BlockWeight([blocks], inputs)
        self.scan = BlockWeight([Blocks(blocks.type + UPPER_BITS, blocks.data)], inputs)
        self.outputs, self.inputs = self.whole.outputs, inputs

    def native_product(self, x: Tensor) -> Tensor:
        return self.scan.native_product(x)

    def rescore(
        self, logits: Tensor, x: Tensor, wanted: Tensor, required: Tensor, rule: Rescoring
    ) -> None:
        rule = widened(rule, self.whole.parts[0].type)
        is_chosen, x = chosen_tokens(logits, wanted, required, rule), round_inputs(x)
        for ids in is_chosen.any(dim=0).nonzero()[:, 0].split(4096):
            logits[:, ids] += x @ (self.whole.rows(ids) - self.scan.rows(ids)).T * is_chosen[:, ids]

    def rows(self, ids: Tensor) -> Tensor:
        return self.whole.rows(ids)

    def as_embedding(self, kernels: Any) -> Weight:
        return self.whole.for_kernels(kernels)

    def as_head(self, kernels: Any) -> Weight:
        [(kind, data)] = self.whole.parts
        row_bytes = math.ceil(self.inputs / CHUNK) * kernels.lower_chunk_bytes(int(kind))
        lower = untouched(torch.uint8, self.outputs, row_bytes, huge_pages=True)
        kernels.pack_lower_bits(lower, data.contiguous(), int(kind), self.inputs)
        return RescoredBlocks(**vars(self.scan.for_kernels(kernels)), lower=lower, type=int(kind))


@dataclass(eq=False)
class RescoredBlocks(KernelWeight):
    """Its operands are the scan's. csrc/blocks/lower_bits.cpp has the layout of the rest."""

    lower: Tensor = field(kw_only=True)
    type: int = field(kw_only=True)
    rescores = True

    def rows(self, ids: Tensor) -> Tensor:
        self.kernels.add_lower_bits(rows := super().rows(ids), self.lower, self.type, ids)
        return rows

    def rescore(
        self, logits: Tensor, x: Tensor, wanted: Tensor, required: Tensor, rule: Rescoring
    ) -> None:
        rule = widened(rule, self.type)
        self.kernels.rescore_blocks(logits, x, self.lower, self.type, wanted, required, *rule)
