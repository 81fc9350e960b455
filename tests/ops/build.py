"""Single ops with given weights, as the loader would leave them."""

import torch

from corelm.configs.model import Rope
from corelm.model.load.memory import new_kv_cache
from corelm.ops.attention import PagedAttention
from corelm.ops.encoding import BidirectionalAttention, LayerNorm
from corelm.ops.experts import Experts
from corelm.ops.formats.codebook_rounding import round_to_nearest
from corelm.ops.formats.integer import round_to_integers
from corelm.ops.formats.plain import PlainWeight
from corelm.ops.formats.scanned_head import round_head
from corelm.ops.gates import RMSNormGated
from corelm.ops.linear import Linear
from corelm.ops.norms import RMSNorm
from corelm.ops.per_layer import MappedEmbedding
from corelm.ops.recurrent import CausalConv1d, GatedDeltaRule
from corelm.ops.rotary import RotaryEmbedding
from corelm.ops.runtime.memory import untouched
from corelm.ops.scaling import GemmaRMSNorm
from corelm.ops.vocabulary import VocabHead


def loaded(op, **tensors):
    op.load(**tensors)
    return op


def rms_norm(ops, weight, eps):
    return loaded(RMSNorm(ops, len(weight), eps), weight=weight)


def gemma_rms_norm(ops, weight, eps):
    return loaded(GemmaRMSNorm(ops, len(weight), eps), weight=weight)


def rms_norm_gated(ops, weight, *options, **keywords):
    return loaded(RMSNormGated(ops, len(weight), *options, **keywords), weight=weight)


def rotary_embedding(ops, head_size, frequencies, positions, gain=1.0, is_neox_style=True, short=0):
    rope = Rope(tuple(frequencies), gain, positions, short, tuple(frequencies[::-1]))
    return loaded(RotaryEmbedding(ops, head_size, rope, is_neox_style))


def plain(ops, weight):
    return PlainWeight(weight, weight.dtype if ops.multiplies_in_bfloat16 else torch.float32)


def for_op(op, weight):
    return weight.for_kernels(op.kernels) if op.uses_kernel else weight


def quantized(op, weight, bits, input_sizes):
    """The bits "stored 4" mean the format of a calibrated int4 checkpoint."""
    if bits == "stored 4":
        return round_to_nearest(op.kernels, weight, 4, input_sizes)
    return (round_to_nearest if bits == 5 else round_to_integers)(
        op.kernels, weight, bits, input_sizes
    )


def linear(ops, weight, bias=None, bits=None, input_sizes=None):
    op = Linear(ops, weight.shape[1], len(weight), bias is not None)
    if bits:
        return loaded(op, weight=for_op(op, quantized(op, weight, bits, input_sizes)), bias=bias)
    stored = for_op(op, plain(ops, weight))
    return loaded(op, weight=stored, bias=bias)


def experts(ops, gate_up, down, top_k, rule, bits=None, tensors=()):
    count, hidden_size, width = down.shape
    op = loaded(Experts(ops, hidden_size, width, count, top_k, rule), **dict(tensors))
    for index, pair in enumerate(zip(gate_up, down, strict=True)):
        pair = (quantized(op, w, bits, None) if bits else plain(ops, w) for w in pair)
        op.add_expert(index, *(for_op(op, weight) for weight in pair))
    return op


def vocab_head(ops, weight, bits=None):
    op = VocabHead(ops, *weight.shape)
    stored = round_head(op.kernels, weight, None) if bits else plain(ops, weight)
    return loaded(op, weight=stored.as_head(op.kernels) if op.uses_kernel else stored)


def paged_attention(ops, kv_heads, head_size, blocks, dtype, balance=None, window=0):
    op = PagedAttention(ops, kv_heads, head_size, window=window)
    op.cache = new_kv_cache(op.cache_spec, blocks, dtype)
    if window:
        op.cache.window_table = torch.arange(blocks).flip(0).int()
    if dtype == torch.int8 and balance is not None:
        op.cache.balance = balance
    return op


def with_states(op, slots):
    op.cache = untouched(torch.float32, slots, *op.cache_spec.shape)
    return op


def causal_conv1d(ops, weight, slots, bias=None):
    op = CausalConv1d(ops, *weight.shape, activates=bias is None)
    return with_states(loaded(op, weight=weight[:, None], bias=bias), slots)


def gated_delta_rule(ops, a_log, dt_bias, key_size, value_size, slots):
    op = GatedDeltaRule(ops, len(a_log), key_size, value_size)
    return with_states(loaded(op, a_log=a_log, dt_bias=dt_bias), slots)


def layer_norm(ops, weight, bias, returns_sum):
    op = LayerNorm(ops, len(weight), 1e-5, bias is not None, returns_sum)
    return loaded(op, weight=weight, bias=bias)


def bidirectional_attention(ops, scale, window, bias, in_bfloat16):
    op = BidirectionalAttention(ops, scale, window)
    op.in_bfloat16, op.bias = in_bfloat16, op.bias if bias is None else bias
    return op


def mapped_embedding(ops, table):
    return loaded(MappedEmbedding(ops, *table.shape), weight=PlainWeight(table))


def any_op(op_class, ops, *setup):
    """By the function above that has the op's name, else by its own constructor."""
    return globals().get(op_class.name, op_class)(ops, *setup)
