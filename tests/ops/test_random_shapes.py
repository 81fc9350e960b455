"""Kernels against native forms on random shapes and strides. `make sanitize` runs these too."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from corelm.configs.engine import BLOCK_SIZE
from corelm.configs.ops import OpConfig
from corelm.model.check.kernels import compare_call
from corelm.model.run.batch import Chunk, Slots, flatten
from corelm.ops.activation import SiluAndMul
from corelm.ops.attention import PagedAttention
from corelm.ops.gates import RMSNormGated, SigmoidAndMul
from corelm.ops.linear import Linear
from corelm.ops.norms import RMSNorm
from corelm.ops.recurrent import CausalConv1d, GatedDeltaRule
from corelm.ops.rotary import RotaryEmbedding
from corelm.ops.vocabulary import VocabHead
from tests.ops import build
from tests.ops.cases import CACHE_DTYPES, DTYPES

RANDOM = st.randoms(use_true_random=True)


def strided(rng, *shape):
    """Axes in any order, with gaps. Its last element ends its memory, so an overrun shows."""
    strides, span = [0] * len(shape), rng.choice([1, 1, 1, 2])
    order = [*range(len(shape))][::-1]
    for axis in order if rng.random() < 0.6 else rng.sample(order, len(order)):
        strides[axis] = span
        span = span * max(1, shape[axis]) + rng.choice([0, 0, 1, 5])
    offset = rng.randrange(4)
    last = offset + sum(max(0, size - 1) * step for size, step in zip(shape, strides, strict=True))
    return torch.randn(last + 1).as_strided(shape, strides, offset)


def size(rng, most):
    """Small as often as large."""
    return int((most + 1) ** rng.random())


def check(isa, op, setup, *calls):
    config = OpConfig(isa)
    kernel, native = (build.any_op(op, c, *setup) for c in (config, config.without(op.name)))
    for args in calls:
        comparison = compare_call(kernel, args, native(*args))
        assert not comparison.failed, comparison


@given(rng=RANDOM)
def test_ops_on_rows(isa, rng):
    rows, heads, width = size(rng, 40) - 1, size(rng, 4), 1 + size(rng, 300)
    x, y = strided(rng, rows, heads, width), strided(rng, rows, heads, width)
    check(isa, RMSNorm, (torch.randn(width), 1e-6), (x,), (x, y))
    check(isa, SiluAndMul, (), (strided(rng, rows, 2 * width),))
    check(isa, SigmoidAndMul, (), (x, y))
    check(isa, RMSNormGated, (torch.randn(width), 1e-6, None, rng.random() < 0.5), (x, y))
    rotary = width, torch.rand(size(rng, width // 2)).tolist(), 50, 1.0, rng.random() < 0.5
    positions = torch.randint(50, (rows,), dtype=torch.int32)
    check(isa, RotaryEmbedding, rotary, (x, y, positions, positions + 1))


@given(rng=RANDOM)
def test_products(isa, rng):
    outputs, inputs = 16 + size(rng, 200), 16 + size(rng, 1200)
    x, bits = strided(rng, size(rng, 260) - 1, inputs), rng.choice([None, 8, 5, 4, "stored 4"])
    weight = strided(rng, outputs, inputs).to(rng.choice(DTYPES))
    check(isa, Linear, (weight, rng.choice([None, torch.randn(outputs)]), bits), (x,))
    allowed = torch.randint(1 << 31, (len(x), -(-outputs // 32)), dtype=torch.int32)
    check(isa, VocabHead, (weight, bits and 8), (x, 0), (x, size(rng, outputs), allowed | 255))


@given(rng=RANDOM)
def test_attention(isa, rng):
    kv_heads, group, head_size = size(rng, 3), size(rng, 5), 8 + size(rng, 160)
    steps = [[size(rng, 200) - 1 for _ in range(3)] for _ in range(3)]
    lengths, blocks = [0, 0, 0], 1 + max(map(sum, zip(*steps, strict=True))) // BLOCK_SIZE
    tables, calls = torch.randperm(3 * blocks).view(3, -1).tolist(), []
    for counts in steps:
        parts = zip(counts, lengths, tables, strict=True)
        _, layout, _ = flatten([Chunk([0] * count, at, table, 0) for count, at, table in parts])
        heads = kv_heads * group, kv_heads, kv_heads
        calls.append((*(strided(rng, sum(counts), n, head_size) for n in heads), layout))
        lengths = [*map(sum, zip(lengths, counts, strict=True))]
    check(isa, PagedAttention, (kv_heads, head_size, 3 * blocks, rng.choice(CACHE_DTYPES)), *calls)


@given(rng=RANDOM)
def test_recurrences(isa, rng):
    counts, layouts = [size(rng, 12) for _ in range(2)], []
    for at in (0, 9):
        slots = Slots(bool(at) * 2, 0, {} if at else {counts[0]: 2}), Slots(1, 1)
        chunks = [Chunk([0] * n, at, [0], 0, own) for n, own in zip(counts, slots, strict=True)]
        layouts.append(flatten(chunks)[1])
    channels, tokens = 8 + size(rng, 1200), sum(counts)
    calls = [(strided(rng, tokens, channels), layout) for layout in layouts]
    check(isa, CausalConv1d, (torch.randn(channels, size(rng, 5)), 3), *calls)
    key_heads, key_size, value_size = size(rng, 3), 8 + size(rng, 70), 8 + size(rng, 70)
    heads = key_heads * size(rng, 3)
    shapes = [(key_heads, key_size)] * 2 + [(heads, value_size), (heads,), (heads,)]
    calls = [(*(strided(rng, tokens, *shape) for shape in shapes), layout) for layout in layouts]
    setup = torch.randn(heads), torch.randn(heads), key_size, value_size, 3
    check(isa, GatedDeltaRule, setup, *calls)
