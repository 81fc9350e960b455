"""Rounds a weight so that its results change least, given the second moment of its inputs.

This is the method of GPTQ (Frantar et al., 2022), in the form of LDLQ (Chee et al., 2023). With
E = W - Q and the second moment H = L Lᵀ, the error of the results is |E L|². Columns are rounded
from the last to the first, and each aims at the value that cancels the errors so far. Each
chunk of columns is rounded with several scales, and each row keeps the one that loses least.
Coordinate descent then rounds each weight again, given the errors of all the others.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from corelm.model.quantize.products import product
from corelm.model.quantize.statistics import InputMoment
from corelm.ops.formats.codebook import Codes
from corelm.ops.formats.codebook_rounding import (
    Codebook,
    chunk_scales,
    pack_codes,
    rotate_rows,
    stack_codes,
)
from corelm.ops.formats.rounding import CHUNK, HADAMARD, ROTATION, weight_balance

# The share by which each input's usual power is raised. A moment shows correlations that other text
# lacks, and more of them the more inputs there are for each token.
LEAST_DAMPING, DAMPING_PER_INPUT = 0.2, 1.6
# Feedback deals with large inputs by itself, so the balance mostly evens out the weights' columns.
BALANCE_POWER = 0.0625
# Multiples of the scale that suits a chunk's size. A negative one mirrors the levels.
TRIAL_SCALES = torch.linspace(0.84, 1.22, 32) * torch.tensor([1, -1]).repeat(16)
# The whole numbers that lose least of normal weights, given that choice of scales. They reach
# further on one side, because a chunk can turn that side to its largest weight.
TRIAL_CODEBOOKS = {
    4: Codebook((-32, -24, -19, -15, -11, -8, -5, -2, 1, 4, 7, 10, 13, 17, 22, 29), 11.55),
    5: Codebook((-23, -20, -17, -15, -13, *range(-11, 13), 14, 16, 19), 7.2),
}
SWEEPS = 4  # of coordinate descent; twice as many would lower the error by another 1%
MOST_WEIGHTS = 1 << 23  # rounded at a time, which bounds the memory


class Feedback(NamedTuple):
    """Of the rotated inputs, in the order of their rounding, reversed."""

    balance: Tensor
    order: Tensor  # it keeps each chunk in its place
    moment: Tensor  # H, damped
    matrix: Tensor  # L, scaled to a unit diagonal
    costs: Tensor  # of each input's squared error: the squares of L's own diagonal


def round_with_feedback(kernels: Any, weight: Tensor, bits: int, feedback: Feedback) -> Codes:
    balance, order, codebook, parts = feedback.balance, feedback.order, TRIAL_CODEBOOKS[bits], []
    for rows in weight.split(max(1, MOST_WEIGHTS // weight.shape[1])):
        rotated = rotate_rows(kernels, rows, balance).gather(1, order.expand(len(rows), -1))
        codes, scales, errors = _round_rows(kernels, rotated, feedback, codebook)
        del rotated
        _improve_codes(kernels, codes, scales, errors, feedback.moment, codebook)
        del errors
        codes = codes.gather(1, order.argsort().expand_as(codes))
        parts.append(pack_codes(codes, scales, codebook, balance))
    return stack_codes(parts)


def feedback_for(weight: Tensor, inputs: InputMoment) -> Feedback:
    """It uses up `inputs.moment`."""
    balance = weight_balance(weight, inputs.usual_sizes, power=BALANCE_POWER)
    moment, usual_powers = inputs.moment, (inputs.usual_sizes * balance).square()
    moment *= balance
    moment *= balance[:, None]
    damping = LEAST_DAMPING + DAMPING_PER_INPUT * len(moment) / inputs.tokens
    # The factor keeps the matrix positive definite in float32, beside the largest tokens.
    moment.diagonal().mul_(1.001).add_(damping * usual_powers)
    floor = 0.1 * damping * usual_powers.median() + 1e-5 * moment.diagonal().mean() + 1e-30
    if padding := -len(moment) % ROTATION:
        moment = pad(moment, (0, padding, 0, padding))
        inputs.moment.data = torch.empty(0)  # frees its memory
    moment.diagonal().add_(floor)  # for inputs that the text never reached
    for rows in moment.split(ROTATION):
        rows.copy_((HADAMARD @ rows).unflatten(1, (-1, ROTATION)).matmul(HADAMARD).flatten(1))
    order = moment.diagonal().argsort(stable=True)  # the largest inputs are rounded first
    order = order[(order // CHUNK).argsort(stable=True)]
    factor = moment.index_select(0, order)
    torch.index_select(factor, 1, order, out=moment)
    torch.linalg.cholesky(moment, out=factor.T)
    diagonal = factor.diagonal().clone()
    return Feedback(balance, order, moment, factor.T.div_(diagonal), diagonal.square())


def _round_rows(
    kernels: Any, rows: Tensor, feedback: Feedback, codebook: Codebook
) -> tuple[Tensor, Tensor, Tensor]:
    """From rotated rows, in the order of `feedback`, to their codes, chunks' scales and errors."""
    nearest, errors, codes, scales = codebook.nearest(), torch.empty_like(rows), [], []
    levels = torch.tensor(codebook.levels).float()[nearest.long()]
    for start in reversed(range(0, rows.shape[1], CHUNK)):
        chunk, done = slice(start, start + CHUNK), slice(start + CHUNK, None)
        targets = weights = rows[:, chunk].contiguous()
        if len(factors := feedback.matrix[done, chunk]):
            targets = weights + product(kernels, errors[:, done], factors.T)
        trials = (chunk_scales(targets, codebook.deviation) * TRIAL_SCALES).bfloat16().float()
        within = feedback.matrix[chunk, chunk].unflatten(1, (-1, 4)).transpose(0, 1).contiguous()
        codes.append(torch.empty(weights.shape, dtype=torch.uint8))
        scales.append(torch.empty(len(rows)))
        results = codes[-1], (own_errors := torch.empty_like(weights)), scales[-1]
        rule = within, feedback.costs[chunk], nearest, levels
        kernels.round_chunk(*results, weights, targets, trials, *rule)
        errors[:, chunk] = own_errors
    return torch.cat(codes[::-1], dim=1), torch.stack(scales[::-1], dim=1).bfloat16(), errors


def _improve_codes(
    kernels: Any, codes: Tensor, scales: Tensor, errors: Tensor, moment: Tensor, codebook: Codebook
) -> None:
    """Coordinate descent on `codes`, in place."""
    gradients = torch.empty_like(errors)
    # E H, in bands of the symmetric H, because `product` copies its weight.
    for columns, part in zip(gradients.split(CHUNK, dim=1), moment.split(CHUNK), strict=True):
        columns.copy_(product(kernels, errors, part))
    table = codebook.nearest(), torch.tensor(codebook.levels).float()
    for _ in range(SWEEPS):
        kernels.improve_codes(codes, gradients, scales.float(), moment, *table)
