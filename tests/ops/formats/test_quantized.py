"""Quantized weights, an op at a time."""

import pytest
import torch

from corelm.configs.ops import OpConfig
from corelm.ops.formats.integer import Bytes, IntegerWeight
from corelm.ops.formats.rounding import mixed_signs, rotate
from corelm.ops.linear import Linear
from tests.ops import build


def rounded_linear(isa, weight, bits):
    """An op with kernels, and the native weight that shares its tensors."""
    native = build.linear(OpConfig(isa).without("linear"), weight, None, bits).weight
    linear = Linear(OpConfig(isa), native.inputs, native.outputs)
    return build.loaded(linear, weight=native.for_kernels(linear.kernels)), native


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("sign", [1, -1])
def test_the_largest_bytes_do_not_saturate(isa, bits, sign):
    """Rotated, both sides are constant, so each pair of products is as large as it can be."""
    flat = rotate(torch.ones(1, 1024))
    linear, native = rounded_linear(isa, (flat * mixed_signs(1024)).expand(32, -1), bits)
    native.balance.fill_(1)
    weight = native.rows(torch.arange(32))
    for x in (flat, rotate(torch.tensor([[1.0, 0.0]]).repeat(1, 512)), flat.repeat(20, 1)):
        torch.testing.assert_close(linear(sign * x), sign * x @ weight.T, rtol=0.01, atol=0)


def test_int4_has_the_bits_of_the_bytes_that_it_stands_for(isa):
    """Also with the largest nibbles and inputs, whose sums some levels keep in 16 bits."""
    (linear, nibbles), flat = (
        rounded_linear(isa, torch.randn(64, 320), 4),
        rotate(torch.ones(1, 320)),
    )
    nibbles.balance.fill_(1)
    nibbles.codes[:, :640] = 255
    whole, scales = (part.flatten(0, 1) for part in nibbles._read(slice(None), slice(None)))
    x = torch.cat([flat, -flat, torch.randn(9, 320)])
    actual = linear(x)
    stored = Bytes((whole + 128).byte(), scales, nibbles.balance)
    linear.weight = IntegerWeight.from_bytes(linear.kernels, stored).for_kernels(linear.kernels)
    assert torch.equal(actual, linear(x))


@pytest.mark.parametrize(("bits", "most"), [(8, 0.0072), (4, 0.075)])
def test_rounding_error_of_normal_weights(isa, bits, most):
    weight = torch.randn(70, 1000)
    rows = rounded_linear(isa, weight, bits)[1].rows(torch.arange(70))
    assert (rows - weight).norm() / weight.norm() < most


def test_rows_and_columns_of_zeros_stay_zero():
    weight, sizes = torch.randn(40, 100), torch.rand(100)
    weight[3], weight[:, 5], sizes[7] = 0, 0, 0
    for matrix in (weight, 0 * weight):
        out = build.linear(OpConfig("portable"), matrix, None, 4, sizes)(torch.randn(2, 100))
        assert out.isfinite().all() and out[:, 3].abs().max() < 1e-20


def test_what_a_heads_rows_share_costs_no_precision(isa):
    rows, hidden = torch.randn(500, 128), torch.randn(8, 128)
    errors = []
    for weight in (rows, rows + 10 * torch.randn(128)):
        head = build.vocab_head(OpConfig(isa), weight, 8)
        logits, exact = head(hidden, 0)[0], hidden @ weight.T
        assert (logits - exact).norm() < 0.05 * exact.norm()  # penalties need the level itself
        assert (head.weight.rows(torch.arange(500).int()) - weight).abs().max() < 0.1
        errors.append((logits - exact).std(dim=1).mean())
    assert errors[1] < 1.1 * errors[0]
