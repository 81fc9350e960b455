"""Rounds a weight to the nearest levels of a codebook."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from corelm.ops.formats.codebook import CodebookWeight, Codes, pack_plane
from corelm.ops.formats.rounding import CHUNK, ROTATION, check_rounding, weight_balance
from corelm.ops.formats.weight import slices

# A fault gives an error near 1. Rounding costs 0.1, or a few times that in a row far from normal.
MOST_ERROR = 0.6


class Codebook(NamedTuple):
    levels: tuple[int, ...]
    deviation: float  # the standard deviation of weights, in units of a level, that suits it best

    def nearest(self) -> Tensor:
        """The code of the level nearest to t is nearest[floor(2 t) + 64], for t from -32 to 32."""
        levels, centres = torch.tensor(self.levels), (torch.arange(128) - 63.5) / 2
        return (centres[:, None] - levels).abs().argmin(dim=1).to(torch.uint8)


# Rotated weights are nearly normal. These whole numbers lose 1% and 6% more of a normal
# distribution than the best real levels (Lloyd-Max) would.
CODEBOOKS = {
    4: Codebook((-32, -24, -19, -15, -11, -8, -5, -2, 1, 4, 7, 10, 14, 18, 23, 31), 11.5),
    5: Codebook((-23, -19, -16, -14, -12, *range(-10, 13), 14, 16, 19, 23), 7.0),
}


def round_to_nearest(
    kernels: Any, weight: Tensor, bits: int, input_sizes: Tensor | None
) -> CodebookWeight:
    codebook, balance, parts = CODEBOOKS[bits], weight_balance(weight, input_sizes), []
    nearest = codebook.nearest()
    for rows in slices(weight):
        rotated = rotate_rows(kernels, rows, balance)
        scales = chunk_scales(rotated, codebook.deviation)
        places = table_places(divide_by_scales(rotated, scales))
        codes = nearest.index_select(0, places.flatten()).view(places.shape)
        parts.append(pack_codes(codes, scales, codebook, balance))
    rounded = CodebookWeight(stack_codes(parts))
    check_rounding(rounded, weight, balance, MOST_ERROR)
    return rounded


def rotate_rows(
    kernels: Any, rows: Tensor, balance: Tensor, centre: Tensor | None = None
) -> Tensor:
    """What levels times scales stand for: the rows less `centre`, over `balance`, and rotated."""
    rotated = torch.empty(len(rows), math.ceil(len(balance) / ROTATION) * ROTATION)
    centre = torch.zeros_like(balance) if centre is None else centre
    kernels.rotate_rows(rotated, rows.contiguous(), centre, 1 / (ROTATION * balance))
    return rotated


def chunk_scales(rotated: Tensor, deviation: float) -> Tensor:
    sizes = [part.square().mean(dim=1).sqrt() for part in rotated.split(CHUNK, 1)]
    return (torch.stack(sizes, dim=1) / deviation).bfloat16()


def divide_by_scales(rotated: Tensor, scales: Tensor) -> Tensor:
    """In place. Where a scale is zero or not finite, the codes make no difference."""
    inverses = scales.float().reciprocal()
    for part, inverse in zip(rotated.split(CHUNK, 1), inverses.T, strict=True):
        part *= inverse[:, None]
    return rotated.nan_to_num_(0, 0, 0)


def table_places(targets: Tensor) -> Tensor:
    """For `Codebook.nearest`."""
    return (targets * 2).add_(64).clamp_(0, 127).int()


def pack_codes(codes: Tensor, scales: Tensor, codebook: Codebook, balance: Tensor) -> Codes:
    levels = torch.tensor(codebook.levels, dtype=torch.int8)
    fifth_bits = pack_plane(codes >> 4, 1) if len(levels) > 16 else codes.new_empty(len(codes), 0)
    return Codes(pack_plane(codes & 15, 4), fifth_bits, scales, levels, balance)


def stack_codes(parts: list[Codes]) -> Codes:
    """The rows of several weights that have the same levels and balance."""
    return parts[0]._replace(
        nibbles=torch.cat([part.nibbles for part in parts]),
        fifth_bits=torch.cat([part.fifth_bits for part in parts]),
        scales=torch.cat([part.scales for part in parts]),
    )
