"""Codebook weights, and the head that is scanned in four bits."""

import math

import pytest
import torch

from corelm.configs.ops import OpConfig
from corelm.model.sampling.bitmask import bitmask
from corelm.ops.formats.codebook import CodebookWeight, quantize_input
from corelm.ops.formats.codebook_rounding import Codebook, pack_codes
from corelm.ops.formats.rounding import HADAMARD
from corelm.ops.runtime.kernels import load_kernels
from corelm.ops.vocabulary import NO_MASK
from tests.ops import build

BITS = ["stored 4", 5]


@pytest.mark.parametrize("bits", BITS)
def test_the_kernel_has_the_very_bits_of_the_native_form(isa, bits):
    weight, config = torch.randn(70, 1000), OpConfig(isa)
    kernel, native = (
        build.linear(c, weight, None, bits) for c in (config, config.without("linear"))
    )
    for rows in (1, 2, 3, 9, 50):
        x = torch.randn(rows, 1000) * torch.logspace(-2, 2, 1000)
        assert torch.equal(kernel(x), native(x))


@pytest.mark.parametrize(("bits", "most"), [("stored 4", 0.099), (5, 0.053)])
def test_rounding_error_of_normal_weights(bits, most):
    weight = torch.randn(300, 1024)
    native = build.linear(OpConfig("portable").without("linear"), weight, None, bits)
    assert (native.weight.rows(torch.arange(300)) - weight).norm() / weight.norm() < most


@pytest.mark.parametrize("count", [16, 32])
@pytest.mark.parametrize("rows", [1, 7])
def test_the_largest_products_do_not_overflow_16_bits(isa, count, rows):
    """Every level is -32 or 31, and every rotated input is as large as the others."""
    codebook = Codebook((-32, *[0] * (count - 2), 31), 1)
    codes = torch.tensor([0, count - 1], dtype=torch.uint8).repeat(16)[:, None].repeat(1, 256)
    native = CodebookWeight(
        pack_codes(codes, torch.ones(32, 1).bfloat16(), codebook, torch.ones(256))
    )
    kernel, out = native.for_kernels(load_kernels(isa, False)), torch.empty(rows, 32)
    for pattern in ([1.0] * 4, [-1.0] * 4, [1.0, 1.0, 0.0, 0.0], [0.0, 0.0, -1.0, -0.99]):
        x = (torch.tensor(pattern * 16) @ HADAMARD / 64).repeat(rows, 4)
        [(whole, _)] = quantize_input(x, torch.ones(256))
        assert 950 < whole[0, :64].view(16, 2, 2).sum(dim=(0, 2)).abs().max() <= 1023
        kernel.multiply(out, x, torch.empty(0))
        assert torch.equal(out, native.native_product(x))


@pytest.fixture(scope="module")
def table():
    return torch.randn(40001, 72, generator=torch.Generator().manual_seed(1)).bfloat16()


def test_the_best_logits_and_the_wanted_ones_get_all_eight_bits(isa, table):
    config, hidden = OpConfig(isa), torch.randn(3, 72) / 4
    head, native = (build.vocab_head(c, table, 8) for c in (config, config.without("vocab_head")))
    exact = hidden @ table.float().T
    best, worst = exact.topk(128).indices, (-exact).topk(20).indices
    wanted = torch.stack([torch.from_numpy(bitmask(row.tolist(), 40001)) for row in worst])
    errors, with_wanted = ((head(hidden, 0, mask)[0] - exact).abs() for mask in (NO_MASK, wanted))
    # Rounding both sides to 8 bits costs about 1.3% of a logit's spread, and 4 bits cost 10%.
    limit = 0.02 * exact.std()
    assert errors.gather(1, best).mean() < limit < errors.gather(1, worst).mean() / 3
    assert max(with_wanted.gather(1, ids).mean() for ids in (best, worst)) < limit
    for mask in (NO_MASK, wanted):
        expected = native(hidden, 0, mask)[0]
        torch.testing.assert_close(head(hidden, 0, mask)[0], expected, rtol=0, atol=1e-4)


def test_a_rows_logits_do_not_depend_on_the_batch(isa, table):
    head, hidden = build.vocab_head(OpConfig(isa), table, 8), torch.randn(9, 72)
    anything = torch.full((9, 1251), -1, dtype=torch.int32)
    alone = torch.cat([head(row, 0)[0] for row in hidden.split(1)])
    assert torch.equal(head(hidden, 0, anything)[0], alone)


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_the_scan_hides_no_number_that_is_not_finite(isa, table, bad):
    hidden, damaged = torch.randn(2, 72), table.clone()
    hidden[0, 3] = damaged[12345, 7] = bad
    logits = build.vocab_head(OpConfig(isa), table, 8)(hidden, 0)[0]
    assert logits.amax(dim=1).isfinite().tolist() == [False, True]
    assert not build.vocab_head(OpConfig(isa), damaged, 8)(hidden[1:], 0)[0].isfinite().all()
