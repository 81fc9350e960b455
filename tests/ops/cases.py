"""Inputs for every op with a kernel. A case is (arguments for build.py, [call arguments])."""

import math
from itertools import product

import torch

from corelm.model.encoders.base import Text, pack
from corelm.model.run.batch import Chunk, Slots, flatten
from corelm.ops.encoding import FUNCTIONS
from corelm.ops.experts import Gate, Rule
from corelm.ops.sampler import Draw
from corelm.ops.vocabulary import NO_MASK

DTYPES = (torch.bfloat16, torch.float32)
CACHE_DTYPES = (*DTYPES, torch.int8)
ROWS = (0, 1, 2, 5, 13, 200)


def layouts(*shape):
    """The same kind of tensor packed, cut from a wider one, transposed, and with outliers."""
    yield torch.randn(shape)
    yield torch.randn(*shape[:-1], 2 * shape[-1] + 3)[..., 3 : 3 + shape[-1]]
    yield torch.randn(shape[::-1]).permute(*range(len(shape))[::-1])
    spiked = torch.randn(shape)
    spiked[..., shape[-1] // 3] *= 6000
    spiked[:1] = 0
    yield spiked


def fused_qkv(tokens, heads, kv_heads, head_size):
    qkv = torch.randn(tokens, heads + 2 * kv_heads, head_size)
    return qkv.split([heads, kv_heads, kv_heads], dim=1)


def one_tensor():
    """For an op with no function of its own here."""
    yield (), [(x,) for width in (2, 14, 128, 1030) for rows in ROWS for x in layouts(rows, width)]


def rms_norm():
    for width in (1, 7, 128, 1027):
        weight = torch.randn(width)
        weight[0] = 96.5
        inputs = [x for rows in ROWS for x in layouts(rows, width)]
        calls = [(x,) for x in (*inputs, *fused_qkv(5, 16, 8, width))]
        yield (weight, 1e-6), calls + [(x, next(layouts(*x.shape))) for x in inputs]
        yield (weight, 1e-6), [(torch.randn(x.shape), x) for x in inputs]


gemma_rms_norm = rms_norm


def rms_norm_gated():
    for width, group_size in ((7, 7), (128, 128), (130, 26)):
        inputs = [x for rows in ROWS for x in layouts(rows, 3, width)]
        calls = [(x, torch.randn(x.shape)) for x in inputs] + [(x,) for x in inputs]
        calls += [(torch.randn(x.shape), x.clamp(min=-9)) for x in inputs]
        for norm_before_gate in (False, True):
            yield (torch.randn(width), 1e-6, group_size, norm_before_gate), calls


def sigmoid_and_mul():
    inputs = [x for width in (3, 64, 259) for rows in ROWS for x in layouts(rows, 2, width)]
    yield (), [(x, torch.randn(x.shape)) for x in inputs] + [(x.cos(), x) for x in inputs]


def silu_and_mul():
    calls = [(x,) for w in (1, 7, 64, 3073) for rows in ROWS for x in layouts(rows, 2 * w)]
    yield (), [*calls, (torch.linspace(-120, 120, 998).view(-1, 2).clamp(min=-75),)]


def gelu_and_mul():
    """Below -9, both forms give less than 1e-30, where the kernel rounds to zero."""
    for setup, calls in silu_and_mul():
        yield setup, [(x.clamp_(min=-9),) for (x,) in calls]


def scale():
    for _, calls in one_tensor():
        yield (0.22,), calls


def experts():
    """With ties and NaN among the logits, and with more tokens for an expert than a block holds."""
    for count, top_k, hidden, width, formats in (
        (3, 2, 70, 37, (None, 8, 5, 4, "stored 4")),
        (26, 4, 260, 40, (None,)),
    ):
        calls = []
        for rows in (0, 1, 5, 300):
            logits = (torch.randn(rows, 2 * count) * 2).round()[:, ::2]
            logits[3:4, 1] = math.nan
            calls += [(x, logits) for x in layouts(rows, hidden)]
            calls.append((torch.randn(rows, hidden), logits, torch.randn(hidden, rows).T))
        weights = torch.randn(count, 2 * width, hidden) * 0.1, torch.randn(count, hidden, width)
        yield (*weights, top_k, Rule(False)), calls
        yield (*weights, top_k, Rule(gate=Gate.GELU), None, {"factors": torch.rand(count)}), calls
        for rule in (Rule(False, True), Rule(True, True)):
            yield (*weights, top_k, rule, None, {"offsets": torch.randn(count) / 4}), calls
        biases = {
            "gate_up_bias": torch.randn(count, 2 * width),
            "down_bias": torch.randn(count, hidden),
        }
        yield (
            (*weights, top_k, Rule(gate=Gate.CLAMPED_SILU, alpha=1.7, limit=1), None, biases),
            calls,
        )
        for bits in formats:
            yield (*(weight.bfloat16() for weight in weights), top_k, Rule(), bits), calls


def rotary_embedding():
    for head_size, pairs in ((128, 64), (64, 8), (22, 11), (7, 3)):
        for neox in (True, False):
            calls = []
            for tokens in ROWS:
                positions = torch.randint(500, (tokens,), dtype=torch.int32)
                q, k, _ = fused_qkv(tokens, 4, 2, head_size)
                places = positions, positions + torch.randint_like(positions, 1, 200)
                calls += [(q, k, *places), (q.flatten(1), k.flatten(1), *places)]
                calls += [(x, k, *places) for x in layouts(tokens, 3, head_size)]
            yield (head_size, torch.rand(pairs).tolist(), 500, 1.1, neox, 300 * neox), calls


def linear():
    for dtype in DTYPES:
        for outputs, inputs in ((9, 1), (33, 7), (70, 257), (96, 1024)):
            weight = (torch.randn(outputs, inputs) * 0.03).to(dtype)
            weight[0, 0] = 40
            calls = [(x,) for rows in ROWS for x in layouts(rows, inputs)]
            yield (weight,), calls
            yield (weight, torch.randn(outputs)), calls
            yield (weight, None, 8), calls
            yield (weight, torch.randn(outputs), 5 if inputs % 3 == 1 else "stored 4"), calls
            yield (weight, torch.randn(outputs), 4, torch.rand(inputs)), calls


def vocab_head():
    for dtype in DTYPES:
        for vocab, width in ((40, 7), (1001, 259)):
            inputs = [x for rows in ROWS for x in layouts(rows, width)]
            calls = [(x, k) for x in inputs for k in (0, 9)]
            for bits in (None, 8):
                yield (torch.randn(vocab, width).to(dtype), bits), calls


def sampler():
    """Flat and peaked logits, with ties; every mix of rules; masks, adjustments and short lists."""
    rules = product((0.3, 1.7), (0, 1, 20, 1500, 10**6), (1, 0.9, 0.02), (0, 0.1))
    spans = [(0, 3 * (row % 2), 3 * row, 3 * row + 3) for row in range(60)]
    draws = [Draw(*rule, 2**32 - 1, 7, row, *spans[row]) for row, rule in enumerate(rules)]
    settings, rows, calls = torch.tensor(draws, dtype=torch.float64), len(draws), []
    for vocab, spread in ((3, 1), (70, 3), (4200, 0.2), (4200, 30)):
        logits = (torch.randn(rows, vocab) * spread * 8).round() / 8
        logits[1, -1], logits[2, 0], logits[3], logits[4, 1] = (
            math.nan,
            math.inf,
            -math.inf,
            -math.inf,
        )
        mask = torch.randint(-(2**31), 2**31, (rows, -(-vocab // 32)), dtype=torch.int32)
        best, ids = logits.sort(descending=True, stable=True)
        changes = torch.rand(rows * 3, 4) * 2
        changes[:, 0] = ids[:, :3].flatten()
        calls += [(logits, NO_MASK, allowed, settings, changes) for allowed in (NO_MASK, mask)]
        calls.append((best[:, :40], ids[:, :40].int(), mask, settings, changes))
    yield (), calls


def paged_attention():
    tables = torch.randperm(60).view(3, 20).tolist()
    steps = [(300, 3, 0), (1, 21, 70), (260, 1, 1), (1, 0, 0), (0, 0, 0), (7, 1, 2)]
    for dtype in CACHE_DTYPES:
        for heads, kv_heads, head_size in ((4, 2, 128), (3, 3, 10), (7, 1, 72), (2, 1, 290)):
            calls, lengths = [], [0, 0, 0]
            for step, counts in enumerate(steps):
                parts = zip(counts, lengths, tables, strict=True)
                _, layout, _ = flatten([Chunk([0] * n, at, table, 0) for n, at, table in parts])
                q, k, v = fused_qkv(sum(counts), heads, kv_heads, head_size)
                if step % 2:
                    k = k.permute(1, 2, 0).contiguous().permute(2, 0, 1)
                k[..., 0] *= 100
                q[..., 0] /= 100
                calls.append((q, k, v, layout))
                lengths = [length + count for length, count in zip(lengths, counts, strict=True)]
            balance = 0.5 + torch.rand(kv_heads, 2, head_size)
            balance[:, 0, 0] = 100
            yield (
                (kv_heads, head_size, 60, dtype, balance, {10: 270, 72: 45}.get(head_size, 0)),
                calls,
            )


def recurrent_layouts():
    """Sequences that start, rest, go on, take snapshots, and start from one in a used slot."""
    for chunks in (
        [(70, 0, Slots(2, 2, {32: 4, 70: 3})), (1, 0, Slots(0, 0)), (0, 0, Slots(1, 1))],
        [(1, 70, Slots(2, 2)), (2, 1, Slots(0, 0, {2: 1}))],
        [(5, 32, Slots(4, 0)), (1, 70, Slots(3, 2)), (3, 2, Slots(1, 1))],
        [(0, 0, Slots())],
        [(2, 0, Slots(2, 2)), (1, 37, Slots(0, 0))],
    ):
        yield flatten([Chunk([0] * n, at, [0], 0, slots) for n, at, slots in chunks])[1]


def causal_conv1d():
    for channels, taps in ((7, 1), (64, 2), (1100, 4)):
        for kind in range(4):
            calls = [
                ([*layouts(len(layout.positions), channels)][kind], layout)
                for layout in recurrent_layouts()
            ]
            yield (torch.randn(channels, taps), 5), calls
        yield (torch.randn(channels, taps), 5, torch.randn(channels)), calls


def gated_delta_rule():
    for key_heads, heads, key_size, value_size in ((2, 2, 128, 128), (2, 6, 9, 37), (1, 3, 16, 5)):
        shapes = [(key_heads, key_size)] * 2 + [(heads, value_size), (heads,), (heads,)]
        for kind in range(4):
            calls = [
                (*([*layouts(len(layout.positions), *shape)][kind] for shape in shapes), layout)
                for layout in recurrent_layouts()
            ]
            yield (torch.linspace(-5, 3, heads), torch.randn(heads), key_size, value_size, 5), calls


def activation():
    """Each row has a large value, since far below zero only the absolute error is small."""
    for function, is_gated in product(FUNCTIONS, (False, True)):
        inputs = [x for w in (1, 7, 517) for rows in (0, 1, 37) for x in layouts(rows, 2 * w)]
        sweep = torch.cat([torch.linspace(-12, 12, 999)[:, None], torch.ones(999, 3)], dim=1)
        calls = [(x.clamp_(min=-2),) for x in inputs]
        yield (function, is_gated), [*calls, (sweep,), (torch.tensor([[math.nan, 1]]),)]


def layer_norm():
    for width in (7, 128, 1027):
        inputs = [x for rows in ROWS for x in layouts(rows, width)]
        sums = [(x, torch.randn(x.shape)) for x in inputs]
        sums += [(torch.randn(x.shape) + 3, x) for x in inputs]
        yield (torch.randn(width), torch.randn(width), False), [(x,) for x in inputs] + sums
        yield (torch.randn(width), None, True), sums


def bidirectional_attention():
    lengths = (1, 0, 17, 33, 2, 131, 300)
    layout, tokens = pack([Text([0] * n) for n in lengths]).layout, sum(lengths)
    for heads, kv_heads, size in ((3, 3, 32), (4, 2, 21), (2, 1, 72)):
        q, k, v = fused_qkv(tokens, heads, kv_heads, size)
        strided = (x.permute(2, 1, 0).contiguous().permute(2, 1, 0) for x in (q * 4, k, v))
        calls = [(q, k, v, layout), (*strided, layout)]
        for window, bias in ((0, None), (0, torch.randn(heads, 41)), (3, None), (70, None)):
            for in_bfloat16 in (False, True):
                yield (size**-0.5, window, bias, in_bfloat16), calls


def multiply():
    inputs = [x for width in (3, 259) for rows in ROWS for x in layouts(rows, 2, width)]
    pairs = [(x, torch.randn(x.shape[-1]).expand(x.shape)) for x in inputs]
    yield (), pairs + [pair[::-1] for pair in pairs]


def add():
    for _, calls in multiply():
        yield (2.5,), calls


def per_layer_gate():
    for width in (7, 256):
        inputs = [x for rows in ROWS for x in layouts(rows, 5, width)]
        yield (3,), [(torch.randn(width, len(x)).T, x) for x in inputs]


def soft_cap():
    wide = torch.randn(2, 20001) * 40
    wide[0, :3] = torch.tensor([math.nan, math.inf, -math.inf])
    for _, calls in one_tensor():
        yield (30,), [*calls, (wide,)]


def mapped_embedding():
    for dtype in DTYPES:
        calls = [(torch.randint(50, (rows,), dtype=torch.int32),) for rows in ROWS]
        yield (torch.randn(50, 37).to(dtype),), calls
