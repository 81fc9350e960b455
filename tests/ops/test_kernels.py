"""Every registered kernel against its native form, on every level that this CPU has."""

import math

import pytest
import torch

import corelm.model.encoders
import corelm.model.families  # noqa: F401  (registers every op)
from corelm.configs.ops import OpConfig
from corelm.model.check.kernels import compare_call
from corelm.model.run.batch import Chunk, Slots, flatten
from corelm.ops.custom_op import CustomOp
from corelm.ops.runtime.kernels import load_kernels
from tests.ops import build, cases

WITH_KERNEL = [name for name, op in CustomOp.registry.items() if op.has_kernel()]


def tensors(args):
    """With all that lies round a view, such as k and v beside q."""
    return [arg if arg._base is None else arg._base for arg in args if torch.is_tensor(arg)]


def has_same_bits(first, second):
    return torch.equal(first.nan_to_num(7), second.nan_to_num(7))


def results(output):
    return output if isinstance(output, tuple) else (output,)


@pytest.mark.parametrize("name", WITH_KERNEL)
def test_kernel_equals_native_form(name, isa):
    config, op = OpConfig(isa), CustomOp.registry[name]
    for setup, calls in getattr(cases, name, cases.one_tensor)():
        kernel, native = (build.any_op(op, c, *setup) for c in (config, config.without(name)))
        assert kernel.uses_kernel and not native.uses_kernel
        for args in calls:
            before = [tensor.clone() for tensor in tensors(args)]
            comparison = compare_call(kernel, args, native(*args))
            assert not comparison.failed, (comparison, [tensor.shape for tensor in before])
            assert all(map(has_same_bits, tensors(args), before))


@pytest.mark.parametrize("name", WITH_KERNEL)
def test_bits_do_not_depend_on_threads(name, isa):
    for setup, calls in getattr(cases, name, cases.one_tensor)():
        outputs = []
        for threads in (1, 5):
            torch.set_num_threads(threads)
            op = build.any_op(CustomOp.registry[name], OpConfig(isa), *setup)
            outputs.append([result for args in calls for result in results(op(*args))])
        assert all(map(has_same_bits, *outputs))


@pytest.mark.parametrize("bits", [None, 8, 5, 4, "stored 4"])
@pytest.mark.parametrize("dtype", cases.DTYPES)
def test_a_row_of_a_product_has_the_same_bits_in_any_batch(isa, dtype, bits):
    linear = build.linear(OpConfig(isa), torch.randn(70, 601).to(dtype), torch.randn(70), bits)
    x = torch.randn(420, 601)
    whole = linear(x)
    for size in (*range(1, 15), 193):
        assert torch.equal(torch.cat([linear(part) for part in x.split(size)]), whole)


@pytest.mark.parametrize("bits", [None, 8, 5, 4, "stored 4"])
def test_parts_of_a_product_add_up_alike_on_one_thread_or_on_several(isa, bits):
    """With 9 panels, 2 threads take whole panels, and 3 take parts of them."""
    weight, x = torch.randn(270, 800), torch.randn(2, 800)
    weight[::7, ::90] *= 1e-9  # lines that packing keeps whole, which a later part must skip
    linear, outputs = build.linear(OpConfig(isa), weight.bfloat16(), None, bits), []
    for threads in (2, 3):
        torch.set_num_threads(threads)
        outputs.append(linear(x))
    native = build.linear(OpConfig(isa).without("linear"), weight.bfloat16(), None, bits)
    assert torch.equal(*outputs) and not compare_call(linear, (x,), native(x)).failed


def attend_in_chunks(isa, dtype, qkv, size, window, fill=0.0):
    attention = build.paged_attention(OpConfig(isa), 2, 24, 20, dtype, None, window)
    (attention.cache.scales if dtype == torch.int8 else attention.cache.data).fill_(fill)
    outputs = []
    for start in range(0, len(qkv[0]), size):
        parts = [part[start : start + size] for part in qkv]
        _, layout, _ = flatten([Chunk([0] * len(parts[0]), start, range(20), 0)])
        outputs.append(attention(*parts, layout))
    return torch.cat(outputs)


@pytest.mark.parametrize("dtype", cases.CACHE_DTYPES)
@pytest.mark.parametrize("window", [0, 270])
def test_attention_has_the_same_bits_at_any_chunk_size_and_over_stale_nan(isa, dtype, window):
    qkv = cases.fused_qkv(601, 4, 2, 24)
    whole = attend_in_chunks(isa, dtype, qkv, 601, window)
    for size in (1, 3, 21, 32, 257):
        assert torch.equal(attend_in_chunks(isa, dtype, qkv, size, window, math.nan), whole)


@pytest.mark.parametrize("dtype", cases.CACHE_DTYPES)
def test_attention_has_the_same_bits_when_threads_divide_a_kv_heads_queries(isa, dtype):
    qkv, results = cases.fused_qkv(270, 12, 2, 24), []
    for threads in (1, 5, 13):
        torch.set_num_threads(threads)
        results.append(attend_in_chunks(isa, dtype, qkv, 13, 0))
    assert torch.equal(results[0], results[1]) and torch.equal(results[0], results[2])


def test_native_attention_equals_torchs():
    q, k, v = cases.fused_qkv(40, 6, 2, 10)
    native = build.paged_attention(
        OpConfig("portable").without("paged_attention"), 2, 10, 2, torch.float32
    )
    expected = torch.nn.functional.scaled_dot_product_attention(
        *(x.transpose(0, 1).contiguous() for x in (q, k, v)), is_causal=True, enable_gqa=True
    )
    actual = native(q, k, v, flatten([Chunk([0] * 40, 0, [1, 0], 0)])[1])
    torch.testing.assert_close(actual, expected.transpose(0, 1).flatten(1))


def test_kernels_raise_on_what_they_cannot_handle(isa):
    config, x = OpConfig(isa), torch.randn(3, 8)
    kernels, ids = load_kernels(isa, False), torch.tensor([0, 1, 99], dtype=torch.int32)
    q, k, v = cases.fused_qkv(3, 2, 1, 8)
    attention = build.paged_attention(config, 1, 8, 2, torch.float32)
    conv = build.causal_conv1d(config, torch.ones(8, 4), 2)
    for call in (
        lambda: conv(x, flatten([Chunk([0] * 3, 0, [0], 0, Slots(0, 2))])[1]),
        lambda: conv(x, flatten([Chunk([0] * 3, 0, [0], 0, Slots(0, 0, {1: 2}))])[1]),
        lambda: build.rms_norm(config, torch.ones(9), 1e-6)(x),
        lambda: build.rms_norm(config, torch.ones(8), 1e-6)(x.bfloat16()),
        lambda: kernels.rms_norm(torch.empty(8, 3).T, x, torch.ones(8), 1e-6),
        lambda: build.linear(config, torch.randn(4, 9))(x),
        lambda: kernels.linear(torch.empty(3, 4), x, torch.zeros(99).byte(), torch.empty(0)),
        lambda: build.rotary_embedding(config, 8, [1.0], 10)(x, x, ids, ids),
        lambda: build.vocab_head(config, torch.randn(50, 8)).weight.rows(ids),
        lambda: attention(q, k, v, flatten([Chunk([0] * 3, 0, [2], 0)])[1]),
        lambda: attention(q, k, v, flatten([Chunk([0] * 3, 31, [1], 0)])[1]),
    ):
        with pytest.raises(ValueError):
            call()
