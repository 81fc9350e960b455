"""Quantizes a loaded layer from outside, with no sample text.

Rounding loses least when it knows how large each input feature will be. To estimate that, the
layer's own `forward` runs once on a row of typical sizes, and each op is replaced by a rule for the
sizes of its results. Any estimate gives a right model; a poor one only loses more to rounding.
"""

from pkgutil import resolve_name
from typing import Any

import numpy as np
import torch
from torch import Tensor

from corelm.configs.quantization import QUANTIZATIONS
from corelm.model.run.example import example_layout
from corelm.ops.activation import SiluAndMul
from corelm.ops.attention import PagedAttention
from corelm.ops.attention_variants import ReusingAttention
from corelm.ops.custom_op import CustomOp, intercept_ops
from corelm.ops.experts import Experts
from corelm.ops.formats.kv_int8 import Int8KVCache
from corelm.ops.formats.plain import PlainWeight
from corelm.ops.formats.rounding import LEAST_SIZE, balance, output_sizes
from corelm.ops.formats.scanned_head import round_head
from corelm.ops.formats.weight import SLICE, Weight
from corelm.ops.gates import RMSNormGated, SigmoidAndMul
from corelm.ops.layer import Layer
from corelm.ops.linear import FusedLinear, Linear
from corelm.ops.norms import RMSNorm
from corelm.ops.recurrent import CausalConv1d, GatedDeltaRule
from corelm.ops.rotary import RotaryEmbedding
from corelm.ops.vocabulary import VocabHead


class Quantizer:
    """Without a `quantization`, it changes no weight."""

    def __init__(self, quantization: str | None, hidden_size: int) -> None:
        self.hidden_size = hidden_size
        self.input_sizes: dict[Layer, Any] = {}  # None for an op that was not called
        self.format = QUANTIZATIONS[quantization] if quantization else None

    def observe(self, layer: Layer) -> None:
        """Estimates the inputs of a decoder layer's ops, and balances its int8 KV caches."""
        estimator, unknown = SizeEstimator(self.hidden_size), torch.ones(1, self.hidden_size)
        with intercept_ops(estimator.result_sizes):
            layer(unknown, unknown, example_layout(layer, 1))
        self.input_sizes = dict.fromkeys(layer.walk()) | estimator.input_sizes
        for op, factors in estimator.kv_balances.items():
            if isinstance(op.cache, Int8KVCache):
                op.cache.balance = factors

    def round(self, op: Linear | Experts, weights: list[Weight]) -> list[Weight]:
        """The matrix of an op in the observed layer, or the two of an expert."""
        if not (self.format and op.may_be_quantized and op in self.input_sizes):
            return weights
        if not isinstance(weights[0], PlainWeight):  # the source has quantized these alone
            return weights
        matrices = [unquantized(weight) for weight in weights]
        sizes = [self.input_sizes[op]]
        if isinstance(op, Experts):
            gate, up = output_sizes(matrices[0], sizes[0]).chunk(2)
            sizes.append(gate * up)
        rounding = resolve_name(f"corelm.ops.formats.{self.format.rounding}")
        pairs = zip(matrices, sizes, strict=True)
        return [rounding(op.kernels, matrix, self.format.bits, own) for matrix, own in pairs]

    def round_head(self, head: VocabHead, table: Weight, final_norm: RMSNorm) -> Weight:
        if not self.format:
            return table
        return round_head(head.kernels, unquantized(table), final_norm.weight.abs())


def unquantized(weight: Weight) -> Tensor:
    """Another format's values are restored."""
    if isinstance(weight, PlainWeight):
        return weight.tensor
    return weight.rows(torch.arange(weight.outputs))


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
            case ReusingAttention(), [query, *_]:
                return torch.ones(1, query[0].numel())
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
        if joins_stream:
            return torch.ones(op.outputs)
        slices = torch.arange(op.outputs).int().split(max(1, SLICE // op.inputs))
        powers = torch.cat([output_sizes(op.weight.rows(ids), sizes) for ids in slices]).square()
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
