"""The 12-bit weights and the head's int8 search lose nothing."""

import math

import pytest
import torch

from corelm.configs.ops import OpConfig
from corelm.model.sampling.bitmask import bitmask
from corelm.ops.runtime.kernels import load_kernels
from tests.ops import build


def packed_bits_per_weight(isa, weight):
    kernels = load_kernels(isa, False)
    packed = torch.empty(kernels.packed_capacity(weight), dtype=torch.uint8)
    return kernels.pack_weight(packed, weight) * 8 / weight.numel()


def assert_round_trip(isa, weight):
    rows = build.vocab_head(OpConfig(isa), weight).weight.rows(
        torch.arange(len(weight), dtype=torch.int32)
    )
    assert torch.equal(rows.view(torch.int32), weight.view(torch.int16).int() << 16)


def test_every_bfloat16_pattern_comes_back_from_12_bits(isa):
    patterns = torch.arange(-(2**15), 2**15).to(torch.int16)
    # Panels of neighbouring patterns, so that each is stored compactly.
    weight = patterns.view(torch.bfloat16).view(-1, 32).repeat(1, 32)
    assert packed_bits_per_weight(isa, weight) < 12.1
    assert_round_trip(isa, weight)


def test_a_tensor_that_does_not_compress_comes_back_too(isa):
    weight = (torch.randperm(2**16) - 2**15).to(torch.int16).view(torch.bfloat16).view(64, -1)
    assert 16 <= packed_bits_per_weight(isa, weight.repeat(16, 1)) < 16.2
    assert_round_trip(isa, weight)


def test_ordinary_weights_take_12_bits(isa):
    weight = (torch.randn(300, 1001) * 0.03).bfloat16()
    assert packed_bits_per_weight(isa, weight[:288, :1000].repeat(4, 1)) < 12.2
    assert_round_trip(isa, weight)


def near_ties():
    """Rows that differ by less than the sketch can see."""
    return torch.randn(1, 96) + 0.002 * torch.randn(5000, 96)


def worst_case_rounding():
    """Each small weight rounds away in the sketch, yet together they make the last row win."""
    weight = torch.zeros(640, 96)
    weight[:, 0] = 1
    weight[:-1:7, 1] = 0.33
    weight[-1, 1:] = 0.0038
    return weight


HEADS = {
    "random": lambda: torch.randn(5000, 96),
    "exact ties": lambda: torch.randn(50, 96).repeat(100, 1),
    "near ties": near_ties,
    "worst rounding": worst_case_rounding,
    "mixed scales": lambda: torch.randn(5000, 96) * torch.logspace(-30, 4, 5000)[:, None],
    "tiny": lambda: torch.randn(900, 96) * 1e-25,
    "zero": lambda: torch.zeros(100, 96),
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("kind", HEADS)
def test_top_logits_equal_the_full_heads_bit_for_bit(isa, dtype, kind):
    head = build.vocab_head(OpConfig(isa), HEADS[kind]().to(dtype))
    hidden = torch.randn(9, 96)
    hidden[0], hidden[1], hidden[2, 5], hidden[3] = 0, 1, 6000, hidden[3] * 1e-12
    logits, ids = head(hidden, 0)[0].sort(dim=1, descending=True, stable=True)
    for k in (1, 20, 100):
        top_logits, top_ids = head(hidden, k)
        assert torch.equal(top_logits, logits[:, :k])
        assert torch.equal(top_ids.long(), ids[:, :k])


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_the_search_never_hides_a_number_that_is_not_finite(isa, bad):
    weight, hidden = torch.randn(3000, 40).bfloat16(), torch.rand(2, 40)
    hidden[0, 3] = bad
    assert build.vocab_head(OpConfig(isa), weight)(hidden, 1)[0].isfinite().tolist() == [
        [False],
        [True],
    ]
    weight[2345, 7] = bad
    assert build.vocab_head(OpConfig(isa), weight)(hidden[1:], 1)[1].item() == 2345


@pytest.mark.parametrize("count", [0, 3, 700, 5001])
def test_a_masked_search_equals_the_masked_full_head(isa, count):
    head, hidden = (
        build.vocab_head(OpConfig(isa), torch.randn(5001, 96).bfloat16()),
        torch.randn(1, 96),
    )
    allowed = torch.randperm(5001)[:count].sort().values
    logits, order = head(hidden, 0)[0][0, allowed].sort(descending=True, stable=True)
    top_logits, top_ids = head(hidden, 20, torch.from_numpy(bitmask(allowed.tolist(), 5001))[None])
    assert torch.equal(top_logits[0, :count], logits[:20])
    assert torch.equal(top_ids[0, :count].long(), allowed[order[:20]])
    assert top_logits[0, count:].isneginf().all()
