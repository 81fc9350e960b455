"""Rounding with error feedback, and the moments that guide it."""

import pytest
import torch

from corelm.model.quantize import error_feedback
from corelm.model.quantize.error_feedback import TRIAL_CODEBOOKS, feedback_for, round_with_feedback
from corelm.model.quantize.statistics import InputMoment, MomentSum
from corelm.ops.formats.codebook import CodebookWeight
from corelm.ops.formats.codebook_rounding import round_to_nearest, table_places
from corelm.ops.runtime.kernels import load_kernels


@pytest.fixture
def kernels(isa):
    torch.manual_seed(0)
    return load_kernels(isa, False)


def errors_on(x, weight, rounded):
    return (x @ (rounded.rows(torch.arange(len(weight))) - weight).T).norm()


@pytest.mark.parametrize("bits", [4, 5])
@pytest.mark.parametrize("inputs", [200, 600])
def test_feedback_beats_rounding_to_nearest_on_correlated_inputs(kernels, bits, inputs):
    weight = torch.randn(64, inputs)
    mixing = torch.randn(inputs, inputs) * torch.logspace(-2, 0, inputs)[:, None]
    seen, unseen = (torch.randn(40 * inputs, inputs) @ mixing for _ in range(2))
    sizes, moment = seen.square().mean(dim=0).sqrt(), seen.T @ seen / len(seen)
    feedback = feedback_for(weight, InputMoment(moment, sizes, len(seen)))
    guided = CodebookWeight(round_with_feedback(kernels, weight, bits, feedback))
    nearest = round_to_nearest(kernels, weight, bits, sizes)
    assert errors_on(unseen, weight, guided) < 0.65 * errors_on(unseen, weight, nearest)


def test_rows_of_zeros_stay_zeros(kernels):
    weight, x = torch.randn(8, 300), torch.randn(2000, 300)
    weight[3] = 0
    feedback = feedback_for(weight, MomentSum(kernels, 300).add(x).finish())
    rows = CodebookWeight(round_with_feedback(kernels, weight, 4, feedback)).rows(torch.arange(8))
    assert not rows[3].any() and (rows - weight).norm() < 0.11 * weight.norm()


def test_the_kernel_keeps_the_best_trial_of_plain_rounding(kernels):
    """Its numbers have few bits, so the order of sums cannot matter."""
    rows, size, nearest = 40, 64, TRIAL_CODEBOOKS[4].nearest()
    levels = torch.tensor(TRIAL_CODEBOOKS[4].levels).float()[nearest.long()]
    weights = (torch.randn(rows, size) * 12 * 16).round() / 16
    targets, costs = weights + torch.randint(-8, 9, (rows, size)) / 16, torch.rand(size) ** 4
    factors = torch.randint(-2, 3, (size, size)).tril(-1) / 32
    scales = torch.stack([torch.randperm(32) / 64 + 0.7578125 for _ in range(rows)])
    scales[:, ::2] *= -1

    errors, misses = torch.zeros(2, rows, 32, size)
    places = torch.empty(rows, 32, size, dtype=torch.int32)
    for j in reversed(range(size)):
        aims = targets[:, j, None] + errors @ factors[:, j]
        places[..., j] = table_places(aims * scales.reciprocal())
        values = levels[places[..., j]] * scales
        errors[..., j], misses[..., j] = weights[:, j, None] - values, aims - values
    best = torch.arange(rows), (misses.square() @ costs).argmin(dim=1)

    results = torch.empty(rows, size, dtype=torch.uint8), torch.empty(rows, size), torch.empty(rows)
    blocked = factors.unflatten(1, (-1, 4)).transpose(0, 1).contiguous()
    kernels.round_chunk(*results, weights, targets, scales, blocked, costs, nearest, levels)
    expected = nearest[places[best]], errors[best], scales[best]
    assert all(map(torch.equal, results, expected))


@pytest.mark.parametrize("bits", [4, 5])
def test_coordinate_descent_lowers_the_error_on_unseen_inputs(kernels, monkeypatch, bits):
    weight = torch.randn(64, 600)
    mixing = torch.randn(600, 600) * torch.logspace(-2, 0, 600)[:, None]
    seen, unseen = torch.randn(2, 24000, 600) @ mixing
    feedback = feedback_for(weight, MomentSum(kernels, 600).add(seen).finish())
    improved = CodebookWeight(round_with_feedback(kernels, weight, bits, feedback))
    monkeypatch.setattr(error_feedback, "SWEEPS", 0)
    plain = CodebookWeight(round_with_feedback(kernels, weight, bits, feedback))
    assert errors_on(unseen, weight, improved) < 0.98 * errors_on(unseen, weight, plain)


@pytest.mark.parametrize("bits", [4, 5])
def test_a_sweep_gives_each_code_in_turn_its_best_level(kernels, bits):
    """Its numbers have few bits, so every sum is exact."""
    rows, size, codebook = 20, 320, TRIAL_CODEBOOKS[bits]
    levels, nearest = torch.tensor(codebook.levels).float(), codebook.nearest()
    upper = torch.randint(-2, 3, (size, size)).triu(1) / 32
    moment = upper + upper.T + torch.diag(2.0 ** torch.randint(1, 4, (size,)))
    scales = torch.tensor([-2, -0.5, 1, 4])[torch.randint(4, (rows, 2))]
    spread = scales.repeat_interleave(256, dim=1)[:, :size]
    weights = (torch.randn(rows, size) * 12 * 16).round() / 16 * spread
    codes = nearest[table_places(weights / spread + torch.randint(-2, 3, (rows, size)))]

    def gradients_of(codes):
        return (weights - levels[codes.long()] * spread) @ moment

    expected, gradients = codes.clone(), gradients_of(codes)
    for j in reversed(range(size)):
        moves = gradients_of(expected)[:, j] / moment[j, j] / spread[:, j]
        expected[:, j] = nearest[table_places(levels[expected[:, j].long()] + moves)]
    assert (expected != codes).float().mean() > 0.2
    kernels.improve_codes(codes, gradients, scales, moment, nearest, levels)
    assert torch.equal(codes, expected) and torch.equal(gradients, gradients_of(expected))


def test_a_moment_weighs_its_rows_and_cuts_huge_ones(kernels):
    x, sizes = torch.randn(301, 700), torch.ones(301)
    sizes[0], x[1] = 10, x[1] * 5000
    counted = x * sizes[:, None]
    counted[1] *= 100 * x.norm(dim=1).median() / x[1].norm()
    expected = counted.double().T @ counted.double() / 301
    moment = MomentSum(kernels, 700).add(x, sizes).finish().moment
    assert (moment - expected).norm() < 1e-3 * expected.norm()
    sampling_noise = 301**-0.5  # of the usual rows, which the large ones must not blur
    assert (moment - expected).std() < 0.02 * sampling_noise
