"""Weights in blocks. The gguf package says what GGUF's bytes mean."""

import math

import pytest
import torch

from corelm.configs.ops import OpConfig
from corelm.configs.rescoring import Rescoring
from corelm.model.check.kernels import compare_call
from corelm.ops.experts import Experts, Rule
from corelm.ops.formats.block_head import BlockHead, widened
from corelm.ops.formats.blocks import (
    GGUF_TYPES,
    Blocks,
    BlockWeight,
    Type,
    round_to_bytes,
    zero_point_blocks,
)
from corelm.ops.formats.rescoring import chosen_tokens
from corelm.ops.linear import Linear
from corelm.ops.vocabulary import NO_MASK, VocabHead
from tests.blocks import OWN_TYPES, block_inputs, random_blocks
from tests.ops import build

TYPES = [*sorted(GGUF_TYPES), *OWN_TYPES]
each_type = pytest.mark.parametrize("kind", TYPES, ids=lambda kind: getattr(kind, "name", kind))


def linear(isa, weight):
    op = Linear(OpConfig(isa), weight.inputs, weight.outputs)
    return build.loaded(op, weight=weight.for_kernels(op.kernels))


def assert_right(isa, weight, counts):
    op, x = linear(isa, weight), torch.randn(max(counts), weight.inputs)
    x[:, 7] *= 3000  # as Qwen3's largest activation
    alone = torch.cat([op(row) for row in x.split(1)])
    assert not compare_call(op, (x,), weight.native_product(x)).failed
    assert all(torch.equal(op(x[:rows]), alone[:rows]) for rows in counts)


@each_type
def test_the_kernel_keeps_every_weight_and_gives_a_row_the_same_bits(isa, kind):
    inputs = 512 if block_inputs(kind) == 256 else 300
    weight = BlockWeight([random_blocks(kind, 37, inputs)], inputs)
    ids = torch.arange(37, dtype=torch.int32)
    assert torch.equal(linear(isa, weight).weight.rows(ids), weight.rows(ids))
    assert_right(isa, weight, (2, 3, 4, 5, 6, 7, 13))


def test_projections_of_several_types_and_reordered_inputs(isa):
    sizes = {Type.Q4_K: 40, Type.Q6_K: 7, Type.Q8_0: 17, Type.IQ4_XS: 70, 4128: 1}
    parts = [random_blocks(kind, outputs, 768) for kind, outputs in sizes.items()]
    assert_right(isa, BlockWeight(parts, 768), (1, 9))
    weight, x = BlockWeight(parts, 768, torch.randperm(768)), torch.randn(3, 768)
    assert_right(isa, weight, (1, 9))
    exact = x @ weight.rows(torch.arange(135)).T
    assert (linear(isa, weight)(x) - exact).norm() < 0.01 * exact.norm()


@each_type
@pytest.mark.parametrize("byte", [0, 127, 128, 255])
def test_the_largest_codes_and_inputs_do_not_saturate(isa, kind, byte):
    weight = BlockWeight([random_blocks(kind, 32, 256, byte)], 256)
    x = torch.tensor([[1.0], [-1.0]]).repeat(4, 256)
    for rows in (x, x[:1]):
        assert not compare_call(linear(isa, weight), (rows,), weight.native_product(rows)).failed


def test_nan_is_passed_on(isa):
    blocks, x = random_blocks(Type.Q4_0, 32, 64), torch.randn(2, 64)
    blocks.data[5, :2] = torch.tensor([math.nan]).half().view(torch.uint8)
    x[1, 40] = math.inf
    is_nan = linear(isa, BlockWeight([blocks], 64))(x).isnan()
    assert is_nan[1].all() and is_nan[0].nonzero().tolist() == [[5]]


def test_experts(isa):
    kernel, native = (
        build.loaded(Experts(ops, 256, 96, 5, 2, Rule(True)))
        for ops in (OpConfig(isa), OpConfig(isa).without("experts"))
    )
    for index in range(5):
        gate_up = [random_blocks(kind, 96, 256) for kind in (Type.Q4_K, Type.Q5_K)]
        pair = BlockWeight(gate_up, 256), BlockWeight([random_blocks(Type.MXFP4, 256, 96)], 96)
        for op in (kernel, native):
            op.add_expert(index, *(build.for_op(op, weight) for weight in pair))
    args = torch.randn(20, 256), torch.randn(20, 5)
    assert not compare_call(kernel, args, native(*args)).failed


@pytest.mark.parametrize(("bits", "group"), [(4, 32), (4, 64), (4, 128), (8, 256), (8, 300)])
def test_scales_and_zero_points_are_kept_exactly(bits, group):
    shape = 5, math.ceil(300 / group)
    codes, zeros = (torch.randint(2**bits, s, dtype=torch.uint8) for s in ((5, 300), shape))
    scales = torch.randn(shape).half()
    spread = [t.float().repeat_interleave(group, 1)[:, :300] for t in (scales, zeros)]
    restored = zero_point_blocks(codes, scales, zeros, bits, group).restore()[:, :300]
    assert torch.equal(restored, spread[0] * (codes - spread[1]))


@pytest.mark.parametrize("size", [1e-4, 1, 1000])
def test_another_type_is_held_in_eight_bits(size):
    weight = torch.randn(20, 100) * size
    restored = Blocks(*round_to_bytes(weight)).restore()[:, :100]
    assert (restored - weight).norm() < 0.006 * weight.norm()


@pytest.mark.parametrize(("kind", "inputs"), [(Type.Q6_K, 512), (Type.Q8_0, 300)])
def test_a_head_gives_its_best_tokens_the_files_own_weights(isa, kind, inputs):
    table, x = BlockHead(random_blocks(kind, 1000, inputs), inputs), torch.randn(9, inputs)
    head = VocabHead(OpConfig(isa, rescoring=Rescoring(4, 8, 2)), 1000, inputs)
    head.load(table.as_head(head.kernels))
    ids = torch.arange(1000, dtype=torch.int32)
    assert torch.equal(head.weight.rows(ids), table.whole.rows(ids))
    exact, rough, logits = table.whole.native_product(x), table.native_product(x), head(x, 0)[0]
    is_chosen = chosen_tokens(rough, NO_MASK, NO_MASK, widened(head.rescoring, kind))
    assert is_chosen.any(dim=1).all() and is_chosen.sum() < 200
    assert 0.03 < (rough - exact).norm() / exact.norm() < 0.08
    torch.testing.assert_close(logits, exact.where(is_chosen, rough), atol=1e-4, rtol=0)
    table.rescore(rough, x, NO_MASK, NO_MASK, head.rescoring)
    torch.testing.assert_close(logits, rough, atol=1e-4, rtol=0)
    assert torch.equal(logits[3:4], head(x[3:4], 0)[0])
