"""Rounds a weight so that its results change least, given the second moment of its inputs.

This is the method of GPTQ (Frantar et al., 2022), in the form of LDLQ (Chee et al., 2023). With
E = W - Q and the second moment H = L Lᵀ, the error of the results is |E L|². Columns are rounded
from the last to the first, and each aims at the value that cancels the errors so far. Each
chunk of columns is rounded with several scales, and each row keeps the one that loses least.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from corelm.model.quantize.statistics import InputMoment
from corelm.ops.formats.codebook import Codes
from corelm.ops.formats.codebook_rounding import (
    CODEBOOKS,
    Codebook,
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
# Multiples of the scale that suits a chunk's size. A negative one mirrors the levels.
TRIAL_SCALES = (0.94, -0.96, 0.98, -1.0, 1.02, -1.04, 1.07, -1.11)
MOST_WEIGHTS = 1 << 23  # rounded at a time, which bounds the memory


class Feedback(NamedTuple):
    """Of the rotated inputs, in the order of their rounding, reversed."""

    order: Tensor  # it keeps each chunk in its place
    matrix: Tensor  # L, scaled to a unit diagonal
    costs: Tensor  # of each input's squared error: the squares of L's own diagonal


def round_with_feedback(kernels: Any, weight: Tensor, bits: int, inputs: InputMoment) -> Codes:
    """It overwrites `inputs.moment`."""
    balance = weight_balance(weight, inputs.usual_sizes, power=BALANCE_POWER)
    feedback, codebook, parts = _feedback(inputs, balance), CODEBOOKS[bits], []
    for rows in weight.split(max(1, MOST_WEIGHTS // weight.shape[1])):
        columns = rotate_rows(kernels, rows, balance).T[feedback.order]
        codes, scales = _round_columns(columns, feedback, codebook)
        codes = codes[feedback.order.argsort()].T.contiguous()
        parts.append(pack_codes(codes, scales.T.contiguous(), codebook, balance))
    return stack_codes(parts)


def _feedback(inputs: InputMoment, balance: Tensor) -> Feedback:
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
    order = moment.diagonal().argsort(stable=True)  # the largest inputs are rounded first
    order = order[(order // CHUNK).argsort(stable=True)]
    factor = moment.index_select(0, order)
    torch.index_select(factor, 1, order, out=moment)
    torch.linalg.cholesky(moment, out=factor.T)
    diagonal = factor.diagonal().clone()
    return Feedback(order, factor.T.div_(diagonal), diagonal.square())


def _round_columns(
    columns: Tensor, feedback: Feedback, codebook: Codebook
) -> tuple[Tensor, Tensor]:
    """From a transposed weight, [inputs, outputs], to codes and scales [chunks, outputs]."""
    targets = columns.clone()
    codes: list[Tensor] = []
    scales: list[Tensor] = []
    for start in reversed(range(0, len(columns), CHUNK)):
        chunk = slice(start, start + CHUNK)
        trials = ChunkTrials(columns[chunk], targets[chunk], codebook)
        trials.solve(feedback.matrix[chunk, chunk], 0, len(trials.codes))
        best_codes, best_scales, errors = trials.best(feedback.costs[chunk])
        targets[:start].addmm_(feedback.matrix[chunk, :start].T, errors)
        codes.insert(0, best_codes)
        scales.insert(0, best_scales)
    return torch.cat(codes), torch.stack(scales)


class ChunkTrials:
    """Rounds a chunk at every trial scale at once. Its tensors are [inputs, trials * outputs]."""

    def __init__(self, columns: Tensor, targets: Tensor, codebook: Codebook) -> None:
        usual = chunk_scales(targets.T, codebook.deviation).float()[:, 0]
        self.scales = torch.cat([usual * factor for factor in TRIAL_SCALES]).bfloat16().float()
        self.inverses = self.scales.reciprocal().nan_to_num(0, 0, 0)
        # A column of `errors` holds the weight until it is rounded, and one of `targets` then
        # holds how far the target was missed.
        self.errors, self.targets = (x.repeat(1, len(TRIAL_SCALES)) for x in (columns, targets))
        self.codes = torch.empty(self.errors.shape, dtype=torch.uint8)
        self.nearest = codebook.nearest()
        self.nearest_levels = torch.tensor(codebook.levels).float()[self.nearest.long()]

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

    def best(self, costs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The codes, scale and errors of each output's best trial."""
        losses = (costs @ self.targets.square_()).view(len(TRIAL_SCALES), -1)
        outputs = losses.shape[1]
        kept = losses.argmin(dim=0) * outputs + torch.arange(outputs)
        return self.codes[:, kept], self.scales[kept].bfloat16(), self.errors[:, kept]

    def _round(self, column: int) -> None:
        places = table_places(self.targets[column] * self.inverses)
        torch.index_select(self.nearest, 0, places, out=self.codes[column])
        rounded = self.nearest_levels.index_select(0, places).mul_(self.scales)
        self.errors[column] -= rounded
        self.targets[column] -= rounded
