"""Qwen3: a pre-norm decoder with grouped-query attention, QK-norm, RoPE and a SwiGLU MLP."""

from torch import Tensor

from corelm.configs.model import ModelConfig
from corelm.configs.ops import OpConfig
from corelm.model.layers import ALL_ROWS, CausalLM, Rows, Stream
from corelm.ops.activation import SiluAndMul
from corelm.ops.attention import PagedAttention
from corelm.ops.layer import Layer
from corelm.ops.layout import BatchLayout
from corelm.ops.linear import FusedLinear, Linear
from corelm.ops.norms import RMSNorm
from corelm.ops.rotary import RotaryEmbedding
from corelm.ops.vocabulary import Embedding, VocabHead


class Qwen3Attention(Layer):
    def __init__(self, config: ModelConfig, ops: OpConfig) -> None:
        hidden, head_size, bias = config.hidden_size, config.head_size, config.source.attention_bias
        q_size, kv_size = config.num_heads * head_size, config.num_kv_heads * head_size
        self.qkv_proj = FusedLinear(
            ops, hidden, bias, q_proj=q_size, k_proj=kv_size, v_proj=kv_size
        )
        self.q_norm = RMSNorm(ops, head_size, config.norm_eps)
        self.k_norm = RMSNorm(ops, head_size, config.norm_eps)
        self.rotary_emb = RotaryEmbedding(ops, head_size, config.rope)
        self.attn = PagedAttention(ops, config.num_kv_heads, head_size, window=config.window)
        self.o_proj = Linear(ops, q_size, hidden, bias)
        self.head_size = head_size

    def forward(self, x: Tensor, layout: BatchLayout) -> Tensor:
        q, k, v = self.qkv_proj.heads(x, self.head_size)  # each is [tokens, heads, head_size]
        q, k = self.rotary_emb(
            self.q_norm(q), self.k_norm(k), layout.positions, layout.text_lengths
        )
        return self.o_proj(self.attn(q, k, v, layout))


class SwiGLU(Layer):
    def __init__(self, config: ModelConfig, ops: OpConfig, bias: bool = False) -> None:
        config.require("hidden_act", "silu", "swish")
        hidden, width = config.hidden_size, config.intermediate_size
        self.gate_up_proj = FusedLinear(ops, hidden, bias, gate_proj=width, up_proj=width)
        self.act_fn = SiluAndMul(ops)
        self.down_proj = Linear(ops, width, hidden, bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(self.act_fn(self.gate_up_proj(x)))


class DecoderLayer(Layer):
    def __init__(self, config: ModelConfig, ops: OpConfig, self_attn: Layer, mlp: Layer) -> None:
        self.input_layernorm = RMSNorm(ops, config.hidden_size, config.norm_eps)
        self.self_attn = self_attn
        self.post_attention_layernorm = RMSNorm(ops, config.hidden_size, config.norm_eps)
        self.mlp = mlp

    def forward(
        self, x: Tensor, residual: Tensor, layout: BatchLayout, rows: Rows = ALL_ROWS
    ) -> Stream:
        x, residual = self.input_layernorm(x, residual)  # adds the two, and normalizes the sum
        x = self.self_attn(x, layout)
        x, residual = self.post_attention_layernorm(x[rows], residual[rows])
        return self.mlp(x), residual


@CausalLM.register("qwen3")
class Qwen3(CausalLM):
    architectures = {"Qwen3ForCausalLM"}
    implemented_keys = {"hidden_act", "attention_bias"}
    harmless_keys = {"use_sliding_window", "max_window_layers"}  # they become layer_types

    def __init__(self, config: ModelConfig, ops: OpConfig) -> None:
        self.embed_tokens = Embedding(config.vocab_size, config.hidden_size)
        self.layers = [self.decoder_layer(own, ops) for own in config.layer_configs()]
        self.norm = RMSNorm(ops, config.hidden_size, config.norm_eps)
        self.lm_head = VocabHead(ops, config.vocab_size, config.hidden_size)

    def decoder_layer(self, config: ModelConfig, ops: OpConfig) -> Layer:
        return DecoderLayer(config, ops, Qwen3Attention(config, ops), SwiGLU(config, ops))
