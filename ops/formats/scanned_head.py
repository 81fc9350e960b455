"""A vocabulary table in 8 bits, of which a step reads little more than the upper four.

All logits come from those. The lower four are then added for the tokens that rescoring.py chooses.
"""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from corelm.configs.rescoring import Rescoring
from corelm.ops.formats.codebook import (
    CodebookWeight,
    Codes,
    pack_plane,
    unpack_plane,
)
from corelm.ops.formats.codebook_rounding import divide_by_scales, rotate_rows
from corelm.ops.formats.integer import MOST_ERROR
from corelm.ops.formats.rescoring import chosen_tokens
from corelm.ops.formats.rounding import CHUNK, ROTATION, check_rounding, weight_balance
from corelm.ops.formats.weight import SLICE, KernelWeight, Weight
from corelm.ops.runtime.memory import untouched

UPPER_LEVELS = torch.arange(-30, 31, 4, dtype=torch.int8)
# The lower four bits add (code - 7.5) / 4 to a level. In eighths, these are whole numbers.
FINE_LEVELS = torch.arange(-15, 16, 2, dtype=torch.int8)


class ScannedHead(Weight):
    """Rows are `centre` plus `scan` plus `fine`. Rows of a vocabulary have much in common, and
    setting that centre apart leaves less to round."""

    rescores = True

    def __init__(self, scan: CodebookWeight, fine: Tensor, centre: Tensor) -> None:
        self.scan, self.fine, self.centre = scan, fine, centre
        self.outputs, self.inputs = scan.outputs, scan.inputs

    def native_product(self, x: Tensor) -> Tensor:
        return self.scan.native_product(x)

    def rescore(
        self, logits: Tensor, x: Tensor, wanted: Tensor, required: Tensor, rule: Rescoring
    ) -> None:
        is_chosen = chosen_tokens(logits, wanted, required, rule)
        ids = is_chosen.any(dim=0).nonzero()[:, 0]
        fine = self.scan.codes.select(ids)._replace(nibbles=self.fine[ids], levels=FINE_LEVELS)
        logits += (x.double() * self.centre).sum(dim=1, keepdim=True).float()
        logits[:, ids] += CodebookWeight(fine).native_product(x) / 8 * is_chosen[:, ids]

    def rows(self, ids: Tensor) -> Tensor:
        codes = self.scan.codes.select(ids)
        fine = (unpack_plane(self.fine[ids], 4) - 7.5) / 4
        return codes.restore(codes.rotated_levels() + fine) + self.centre

    def as_head(self, kernels: Any) -> Weight:
        scan = self.scan.for_kernels(kernels)
        return RescoredHead(**vars(scan), fine=self.fine, centre=self.centre)


@dataclass(eq=False)
class RescoredHead(KernelWeight):
    """Its operands are the scan's."""

    fine: Tensor = field(kw_only=True)
    centre: Tensor = field(kw_only=True)
    rescores = True

    def rows(self, ids: Tensor) -> Tensor:
        (panels, *others), rows = self.operands, self.kernels.empty(len(ids), self.inputs)
        self.kernels.restore_rows(rows, panels, self.fine, *others, self.centre, ids)
        return rows

    def rescore(
        self, logits: Tensor, x: Tensor, wanted: Tensor, required: Tensor, rule: Rescoring
    ) -> None:
        _, scales, _, balance = self.operands
        tensors = self.fine, scales, balance, self.centre
        self.kernels.rescore_logits(logits, x, *tensors, wanted, required, *rule)


def round_head(kernels: Any, table: Tensor, input_sizes: Tensor | None) -> ScannedHead:
    # Any row near the mean will do. numpy's bits do not depend on the number of threads.
    centre = torch.from_numpy(table[::32].float().numpy().mean(axis=0))
    sample = table[:: max(1, len(table) // 8192)]  # plenty to tell the sizes of columns
    balance = weight_balance(sample, input_sizes, centre)
    padded, count = math.ceil(len(centre) / ROTATION) * ROTATION, max(1, SLICE // len(centre))
    upper, lower = (untouched(torch.uint8, len(table), padded // 2, huge_pages=True) for _ in "ul")
    scales = torch.empty(len(table), math.ceil(padded / CHUNK), dtype=torch.bfloat16)
    for first in range(0, len(table), count):
        rows = slice(first, first + count)
        rotated = rotate_rows(kernels, table[rows], balance, centre)
        largest = [part.amax(dim=1) for part in rotated.abs().split(CHUNK, 1)]
        scales[rows] = torch.stack(largest, dim=1) * (4 / 127.5)
        codes = divide_by_scales(rotated, scales[rows]).mul_(4).add_(128).clamp_(0, 255).byte()
        upper[rows], lower[rows] = pack_plane(codes >> 4, 4), pack_plane(codes & 15, 4)
    scan = Codes(upper, upper.new_empty(len(table), 0), scales, UPPER_LEVELS, balance)
    head = ScannedHead(CodebookWeight(scan), lower, centre)
    check_rounding(head, table, balance, MOST_ERROR[8], centre)
    return head
