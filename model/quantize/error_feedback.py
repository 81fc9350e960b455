"""Rounds a weight so that its results change least, given the second moment of its inputs.

This is the method of GPTQ (Frantar et al., 2022), in the form of LDLQ (Chee et al., 2023). With
E = W - Q and the second moment H = L Lᵀ, the error of the results is |E L|². Columns are rounded
from the last to the first, and each aims at the value that cancels the errors so far.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from corelm.model.quantize.statistics import InputMoment
from corelm.ops.formats.codebook import Codes
from corelm.ops.formats.codebook_rounding import (
    CODEBOOKS,
    chunk_scales,
    pack_codes,
    rotate_rows,
    stack_codes,
    table_places,
)
from corelm.ops.formats.rounding import CHUNK, HADAMARD, ROTATION, weight_balance

# The share by which each input's usual power is raised. A moment from few tokens shows correlations
# that other text lacks, so the share grows with the number of inputs for each token.
LEAST_DAMPING, DAMPING_PER_INPUT = 0.02, 0.4
# Feedback deals with large inputs by itself, so the balance mostly evens out the weights' columns.
BALANCE_POWER = 0.125
HEADROOM = 1.03  # feedback spreads the targets beyond the weights themselves
MOST_WEIGHTS = 1 << 23  # rounded at a time, which bounds the memory


def round_with_feedback(kernels: Any, weight: Tensor, bits: int, inputs: InputMoment) -> Codes:
    """It overwrites `inputs.moment`."""
    balance = weight_balance(weight, inputs.usual_sizes, power=BALANCE_POWER)
    order, feedback = _feedback_matrix(inputs, balance)
    codebook, parts = CODEBOOKS[bits], []
    for rows in weight.split(max(1, MOST_WEIGHTS // weight.shape[1])):
        rotated = rotate_rows(kernels, rows, balance)
        scales = chunk_scales(rotated, codebook.deviation / HEADROOM)
        solver = ColumnSolver(rotated.T[order], scales.T.float(), (order // CHUNK).tolist(), bits)
        solver.solve(feedback, 0, len(order))
        codes = solver.codes[order.argsort()].T.contiguous()
        parts.append(pack_codes(codes, scales, codebook, balance))
    return stack_codes(parts)


def _feedback_matrix(inputs: InputMoment, balance: Tensor) -> tuple[Tensor, Tensor]:
    """The order of the rotated inputs, smallest first, and L in that order with a unit diagonal."""
    moment, usual_powers = inputs.moment, (inputs.usual_sizes * balance).square()
    moment *= balance
    moment *= balance[:, None]
    damping = LEAST_DAMPING + DAMPING_PER_INPUT * len(moment) / inputs.tokens
    # The factor keeps the matrix positive definite in float32, beside the largest tokens.
    moment.diagonal().mul_(1.001).add_(damping * usual_powers)
    floor = 0.1 * damping * usual_powers.median() + 1e-5 * moment.diagonal().mean() + 1e-30
    if padding := -len(moment) % ROTATION:
        moment = pad(moment, (0, padding, 0, padding))
    moment.diagonal().add_(floor)  # for inputs that the text never reached
    for rows in moment.split(ROTATION):
        rows.copy_((HADAMARD @ rows).unflatten(1, (-1, ROTATION)).matmul(HADAMARD).flatten(1))
    order = moment.diagonal().argsort(stable=True)
    factor = moment.index_select(0, order)
    torch.index_select(factor, 1, order, out=moment)
    torch.linalg.cholesky(moment, out=factor.T)
    return order, factor.T.div_(factor.diagonal().clone())


class ColumnSolver:
    """Holds a weight transposed, [inputs, outputs], so that each of its columns is contiguous."""

    def __init__(self, columns: Tensor, scales: Tensor, chunk_of: list[int], bits: int) -> None:
        self.errors, self.targets = columns, columns.clone()  # a column's error, once it is rounded
        self.codes = torch.empty(columns.shape, dtype=torch.uint8)
        self.scales, self.inverses = scales.contiguous(), scales.reciprocal().nan_to_num(0, 0, 0)
        self.inverses = self.inverses.contiguous()
        self.chunk_of = chunk_of
        self.nearest = CODEBOOKS[bits].nearest()
        self.nearest_levels = torch.tensor(CODEBOOKS[bits].levels).float()[self.nearest.long()]

    def solve(self, feedback: Tensor, start: int, end: int) -> None:
        """By halves, so that nearly all the arithmetic is in large matrix products."""
        if end - start == 1:
            self._round(start)
            return
        middle = (start + end) // 2
        self.solve(feedback, middle, end)
        self.targets[start:middle].addmm_(
            feedback[middle:end, start:middle].T, self.errors[middle:end]
        )
        self.solve(feedback, start, middle)

    def _round(self, column: int) -> None:
        chunk = self.chunk_of[column]
        places = table_places(self.targets[column] * self.inverses[chunk])
        torch.index_select(self.nearest, 0, places, out=self.codes[column])
        levels = self.nearest_levels.index_select(0, places)
        self.errors[column].addcmul_(levels, self.scales[chunk], value=-1)
