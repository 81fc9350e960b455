"""The mixers of Qwen3.5: Gated DeltaNet in most layers, and attention with a gate in the rest."""

import math

import torch
from torch import Tensor

from corelm.configs.model import ModelConfig, refuse_options
from corelm.model.families.qwen3 import Attention
from corelm.model.load.builder import Builder
from corelm.ops import (
    BatchLayout,
    CausalConv1d,
    GatedDeltaRule,
    RMSNormGated,
    RotaryEmbedding,
    SigmoidAndMul,
)


class GatedAttention(Attention):
    query_parts = 2  # the query and its gate

    def __init__(self, build: Builder, layer: str, sizes: Tensor, rotary: RotaryEmbedding) -> None:
        super().__init__(build, layer, sizes, rotary)
        self.gate = SigmoidAndMul(build.ops)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, layout: BatchLayout) -> Tensor:
        query, gate = q[:, 0::2], q[:, 1::2]
        return self.gate(super().attend(query, k, v, layout).view(gate.shape), gate).flatten(1)


class GatedDeltaNet:
    def __init__(self, build: Builder, layer: str, sizes: Tensor, rotary: RotaryEmbedding) -> None:
        config, name, read = build.config, f"{layer}.linear_attn", build.checkpoint.read
        heads, self.key_size, self.value_size, channels, taps = _dimensions(config)
        values = heads * self.value_size
        self.qkv_widths = [(channels - values) // 2, (channels - values) // 2, values]
        parts = {"qkv": channels, "z": values, "a": heads, "b": heads}
        self.widths = list(parts.values())
        self.in_proj, sizes = build.sized_linear(
            name, sizes, False, **{f"in_proj_{part}": width for part, width in parts.items()}
        )
        filters = read(f"{name}.conv1d.weight", channels, 1, taps)[:, 0]
        self.conv1d = CausalConv1d(build.ops, filters, build.state_slots)
        a_log, dt_bias = read(f"{name}.A_log", heads), read(f"{name}.dt_bias", heads)
        self.delta_rule = GatedDeltaRule(
            build.ops, a_log, dt_bias, self.key_size, self.value_size, build.state_slots
        )
        weight = read(f"{name}.norm.weight", self.value_size)
        self.norm = RMSNormGated(build.ops, weight, config.norm_eps, norm_before_gate=True)
        sizes = sizes[channels : channels + values] * self.norm.weight.abs().repeat(heads)
        self.out_proj = build.linear(name, sizes, False, out_proj=config.hidden_size)

    def __call__(self, x: Tensor, layout: BatchLayout, rows: Tensor | None) -> Tensor:
        qkv, z, a, b = self.in_proj(x).split_with_sizes(self.widths, 1)
        q, k, v = self.conv1d(qkv, layout).split_with_sizes(self.qkv_widths, 1)
        # Into heads. With `view`, torch.compile would need a second graph for a single token.
        q, k = (part.unfold(1, self.key_size, self.key_size) for part in (q, k))
        v, z = (part.unfold(1, self.value_size, self.value_size) for part in (v, z))
        x = self.norm(self.delta_rule(q, k, v, a, b, layout), z).flatten(1)
        return self.out_proj(x if rows is None else x[rows])

    @staticmethod
    def memory(config: ModelConfig, cache_dtype: torch.dtype) -> tuple[int, int]:
        heads, key_size, value_size, channels, taps = _dimensions(config)
        matrices = math.prod(GatedDeltaRule.state_shape(heads, key_size, value_size))
        return 0, 4 * (matrices + math.prod(CausalConv1d.state_shape(channels, taps)))


def _dimensions(config: ModelConfig) -> tuple[int, int, int, int, int]:
    """Value heads, the sizes of a key and a value, and the convolution's channels and taps."""
    own = config.source
    key_heads, key_size = own.linear_num_key_heads, own.linear_key_head_dim
    heads, value_size = own.linear_num_value_heads, own.linear_value_head_dim
    taps = own.linear_conv_kernel_dim
    refuse_options(
        {"a linear_* size below 1": min(key_heads, key_size, heads, value_size, taps) < 1}
    )
    refuse_options(
        {"a linear_num_value_heads that is no multiple of linear_num_key_heads": heads % key_heads}
    )
    return heads, key_size, value_size, 2 * key_heads * key_size + heads * value_size, taps
