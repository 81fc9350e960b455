"""LFM2, LFM2-MoE and LFM3: a short gated convolution in most layers, and attention in the rest."""

import math
from typing import Any

from torch import Tensor

from corelm.configs.model import ModelConfig, require_positive
from corelm.configs.ops import OpConfig
from corelm.model.families.qwen3_moe import EXPERT_KEYS, declare_experts
from corelm.model.layers import ALL_ROWS, CausalLM, Rows, Stream
from corelm.model.naming import named
from corelm.ops.activation import SiluAndMul
from corelm.ops.attention import PagedAttention
from corelm.ops.elementwise import Multiply
from corelm.ops.experts import Router, Rule
from corelm.ops.gates import SigmoidAndMul
from corelm.ops.layer import Layer
from corelm.ops.layout import BatchLayout
from corelm.ops.linear import FusedLinear, Linear
from corelm.ops.norms import RMSNorm
from corelm.ops.recurrent import CausalConv1d
from corelm.ops.rotary import RotaryEmbedding
from corelm.ops.vocabulary import Embedding, VocabHead

WIDTH_KEYS = {"block_auto_adjust_ff_dim", "block_ffn_dim_multiplier", "block_multiple_of"}
ROUTING_KEYS = {"num_dense_layers", "use_expert_bias", "routed_scaling_factor", "norm_topk_prob"}


class ShortConv(Layer):
    def __init__(self, config: ModelConfig, ops: OpConfig) -> None:
        require_positive(config.source, "conv_L_cache")
        hidden, taps, bias = config.hidden_size, config.source.conv_L_cache, config.source.conv_bias
        self.in_proj = Linear(ops, hidden, 3 * hidden, bias)
        self.multiply = Multiply(ops)
        self.conv = CausalConv1d(ops, hidden, taps, bias, activates=False)
        self.out_proj = Linear(ops, hidden, hidden, bias)

    def forward(self, x: Tensor, layout: BatchLayout) -> Tensor:
        before, after, x = self.in_proj(x).chunk(3, dim=1)
        return self.out_proj(self.multiply(self.conv(self.multiply(before, x), layout), after))


class LfmAttention(Layer):
    """In LFM3 it may have a gate for each head, and its parts have the usual names."""

    def __init__(self, config: ModelConfig, ops: OpConfig) -> None:
        hidden, size, source = config.hidden_size, config.head_size, config.source
        is_lfm3 = source.model_type == "lfm3"
        q_size, kv_size = config.num_heads * size, config.num_kv_heads * size
        bias, norm = is_lfm3 and source.attention_bias, "norm" if is_lfm3 else "layernorm"
        self.qkv_proj = FusedLinear(
            ops, hidden, bias, q_proj=q_size, k_proj=kv_size, v_proj=kv_size
        )
        self.q_norm = named(f"q_{norm}", RMSNorm(ops, size, config.norm_eps))
        self.k_norm = named(f"k_{norm}", RMSNorm(ops, size, config.norm_eps))
        self.rotary_emb = RotaryEmbedding(ops, size, config.rope)
        self.attn = PagedAttention(ops, config.num_kv_heads, size, window=config.window)
        self.is_gated, self.head_size = is_lfm3 and source.use_attention_gate, size
        if self.is_gated:
            self.g_proj = Router(ops, hidden, config.num_heads)  # as small, and never quantized
            self.gate = SigmoidAndMul(ops)
        self.o_proj = named("o_proj" if is_lfm3 else "out_proj", Linear(ops, q_size, hidden, bias))

    def forward(self, x: Tensor, layout: BatchLayout) -> Tensor:
        q, k, v = self.qkv_proj.heads(x, self.head_size)
        places = layout.positions, layout.text_lengths
        attended = self.attn(*self.rotary_emb(self.q_norm(q), self.k_norm(k), *places), v, layout)
        if self.is_gated:
            gates = self.g_proj(x)[..., None].expand(q.shape)
            attended = self.gate(attended.view(q.shape), gates).flatten(1)
        return self.o_proj(attended)


class LfmMLP(Layer):
    def __init__(self, config: ModelConfig, ops: OpConfig) -> None:
        hidden, width, source = config.hidden_size, config.intermediate_size, config.source
        if source.model_type == "lfm2" and source.block_auto_adjust_ff_dim:
            require_positive(source, "block_ffn_dim_multiplier", "block_multiple_of")
            width, step = int(2 * width / 3), source.block_multiple_of
            if source.block_ffn_dim_multiplier is not None:
                width = math.ceil(int(source.block_ffn_dim_multiplier * width) / step) * step
        self.gate_up_proj = FusedLinear(ops, hidden, w1=width, w3=width)
        self.act_fn = SiluAndMul(ops)
        self.w2 = Linear(ops, width, hidden)

    def forward(self, x: Tensor) -> Tensor:
        return self.w2(self.act_fn(self.gate_up_proj(x)))


class LfmMoE(Layer):
    def __init__(self, config: ModelConfig, ops: OpConfig) -> None:
        source = config.source
        rule = Rule(source.norm_topk_prob, uses_sigmoid=True)
        self.experts = declare_experts(config, ops, EXPERT_KEYS, rule)
        self.experts.factor = source.routed_scaling_factor
        if source.use_expert_bias:
            self.experts.declare("offsets", self.experts.count, name="{parent}.expert_bias")
        self.gate = Router(ops, config.hidden_size, self.experts.count)

    def forward(self, x: Tensor) -> Tensor:
        return self.experts(x, self.gate(x))


class LfmLayer(Layer):
    def __init__(self, config: ModelConfig, ops: OpConfig) -> None:
        source, sizes = config.source, (config.hidden_size, config.norm_eps)
        self.is_conv = config.layer_types[config.layer] == "conv"
        self.is_sandwiched = source.model_type == "lfm3" and source.use_sandwich_norm
        self.operator_norm, self.ffn_norm = RMSNorm(ops, *sizes), RMSNorm(ops, *sizes)
        if self.is_conv:
            self.conv = ShortConv(config, ops)
        else:
            self.self_attn = LfmAttention(config, ops)
        is_sparse = source.model_type == "lfm2_moe" and config.layer >= source.num_dense_layers
        self.feed_forward = LfmMoE(config, ops) if is_sparse else LfmMLP(config, ops)
        if self.is_sandwiched:
            self.post_operator_norm, self.post_ffn_norm = RMSNorm(ops, *sizes), RMSNorm(ops, *sizes)

    def forward(
        self, x: Tensor, residual: Tensor, layout: BatchLayout, rows: Rows = ALL_ROWS
    ) -> Stream:
        x, residual = self.operator_norm(x, residual)
        x = (self.conv(x, layout) if self.is_conv else self.self_attn(x, layout))[rows]
        x = self.post_operator_norm(x) if self.is_sandwiched else x
        x, residual = self.ffn_norm(x, residual[rows])
        x = self.feed_forward(x)
        return self.post_ffn_norm(x) if self.is_sandwiched else x, residual


@CausalLM.register("lfm2", "lfm2_moe", "lfm3")
class Lfm(CausalLM):
    architectures = {"Lfm2ForCausalLM", "Lfm2MoeForCausalLM", "Lfm3ForCausalLM"}
    implemented_keys = {"norm_eps", "conv_bias", "conv_L_cache", *WIDTH_KEYS, *ROUTING_KEYS}
    implemented_keys |= {*EXPERT_KEYS, "use_sandwich_norm", "use_attention_gate", "attention_bias"}
    harmless_keys = {"full_attn_idxs", "output_router_logits"}  # the first becomes layer_types
    layer_types = {"full_attention", "sliding_attention", "conv"}

    def __init__(self, config: ModelConfig, ops: OpConfig) -> None:
        self.embed_tokens = Embedding(config.vocab_size, config.hidden_size)
        self.layers = [LfmLayer(own, ops) for own in config.layer_configs()]
        self.norm = named("embedding_norm", RMSNorm(ops, config.hidden_size, config.norm_eps))
        self.lm_head = VocabHead(ops, config.vocab_size, config.hidden_size)

    @classmethod
    def adapt_config(cls, source: Any) -> None:
        source.rms_norm_eps = source.norm_eps
