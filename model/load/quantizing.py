"""Quantizes a loaded layer from outside, with no sample text.

Rounding loses least when it knows how large each input feature will be. To estimate that, the
layer's own `forward` runs once on a row of typical sizes, and each op is replaced by a rule for the
sizes of its results. Any estimate gives a right model; a poor one only loses more to rounding.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from corelm.model.run.batch import Chunk, flatten
from corelm.ops.activation import SiluAndMul
from corelm.ops.attention import PagedAttention
from corelm.ops.custom_op import CustomOp, intercept_ops
from corelm.ops.experts import Experts
from corelm.ops.formats.codebook_rounding import round_to_nearest
from corelm.ops.formats.kv_int8 import Int8KVCache
from corelm.ops.formats.plain import PlainWeight, Weight
from corelm.ops.formats.quantized import round_to_integers
from corelm.ops.formats.rounding import LEAST_SIZE, balance, output_sizes
from corelm.ops.formats.scanned_head import FINE_RULE, ScannedHead, round_head
from corelm.ops.gates import RMSNormGated, SigmoidAndMul
from corelm.ops.layer import Layer
from corelm.ops.linear import FusedLinear, Linear
from corelm.ops.norms import RMSNorm
from corelm.ops.recurrent import CausalConv1d, GatedDeltaRule
from corelm.ops.rotary import RotaryEmbedding
from corelm.ops.vocabulary import VocabHead

FORMATS: dict[int, Callable[..., Weight]] = {
    8: round_to_integers,
    5: round_to_nearest,
    4: round_to_integers,
}


def quantize_layer(layer: Layer, hidden_size: int, bits: int | None) -> dict[CustomOp, Tensor]:
    """Quantizes its linear layers to `bits`, if given, and balances its int8 KV caches.

    Returns the sizes of the ops' inputs."""
    estimator, unknown = SizeEstimator(hidden_size), torch.ones(1, hidden_size)
    with intercept_ops(estimator.result_sizes):
        layer(unknown, unknown, flatten([Chunk([0], 0, [0], 1)])[1])
    for op in layer.walk():
        if bits and isinstance(op, Linear) and op.may_be_quantized:
            assert isinstance(op.weight, PlainWeight)
            sizes = estimator.input_sizes.get(op)
            op.weight = FORMATS[bits](op.kernels, op.weight.tensor, bits, sizes)
        elif isinstance(op, PagedAttention) and isinstance(op.cache, Int8KVCache):
            op.cache.balance = estimator.kv_balances.get(op, op.cache.balance)
    return estimator.input_sizes


def quantize_head(head: VocabHead, final_norm: RMSNorm) -> None:
    assert isinstance(head.weight, PlainWeight)
    sizes = final_norm.weight.abs()
    head.weight = round_head(head.kernels, head.weight.tensor, sizes)


def choose_rescoring(head: VocabHead, bits: int | None) -> None:
    if isinstance(head.weight, ScannedHead) and bits != 4:
        head.weight.rule = FINE_RULE


class SizeEstimator:
    def __init__(self, hidden_size: int) -> None:
        self.hidden_size = hidden_size
        self.input_sizes: dict[CustomOp, Tensor] = {}
        self.kv_balances: dict[PagedAttention, Tensor] = {}
        self._rotated_pairs = 0

    def result_sizes(self, op: CustomOp, *args: Any) -> Any:
        match op, args:
            case Linear(), [x]:
                return self._linear(op, x[0].abs())[None]
            case Experts(), [x, *_]:
                self.input_sizes[op] = x[0].abs()
                return torch.ones_like(x)
            case PagedAttention(), [query, key, value, _]:
                return self._attention(op, query[0], key[0], value[0].abs()).view(1, -1)
            case RMSNorm(), [_, residual]:  # nothing is assumed of the residual stream
                return op.weight.abs()[None], residual
            case RMSNormGated(), [_, gate]:
                return gate * op.weight.abs()
            case RotaryEmbedding(), [query, key, *_]:
                self._rotated_pairs = len(op.rope.frequencies)
                return query, key
            case SiluAndMul(), [x]:
                gate, up = x.chunk(2, dim=-1)
                return gate * up
            case (SigmoidAndMul() | CausalConv1d(), [x, _]) | (GatedDeltaRule(), [_, _, x, *_]):
                return x
        return op.forward_native(*args)

    def _linear(self, op: Linear, sizes: Tensor) -> Tensor:
        self.input_sizes[op] = sizes
        joins_stream = op.outputs == self.hidden_size and not isinstance(op, FusedLinear)
        if joins_stream or not isinstance(op.weight, PlainWeight):
            return torch.ones(op.outputs)
        powers = output_sizes(op.weight.tensor, sizes).square()
        return (powers + op.bias.square() if len(op.bias) else powers).sqrt()

    def _attention(self, op: PagedAttention, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        kv_heads = len(key)
        keys = balance(self._after_rope(query, kv_heads), self._after_rope(key, kv_heads))
        self.kv_balances[op] = torch.stack([keys, value.clamp(min=LEAST_SIZE)], dim=1)
        return value.repeat_interleave(len(query) // kv_heads, dim=0)

    def _after_rope(self, sizes: Tensor, kv_heads: int) -> Tensor:
        """For each KV head. Rotation mixes each feature with its pair."""
        pairs = self._rotated_pairs
        powers = np.square(sizes.numpy()).reshape(kv_heads, -1, sizes.shape[1]).mean(axis=1)
        powers[:, : 2 * pairs] = np.tile(powers[:, :pairs] + powers[:, pairs : 2 * pairs], 2) / 2
        return torch.from_numpy(powers).sqrt()
