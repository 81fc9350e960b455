"""Llama: Qwen3's architecture without QK-norm, and with optional biases in the MLP."""

from torch import Tensor

from corelm.configs.model import ModelConfig
from corelm.configs.ops import OpConfig
from corelm.model.families.qwen3 import DecoderLayer, Qwen3, SwiGLU
from corelm.model.layers import CausalLM
from corelm.ops.attention import PagedAttention
from corelm.ops.layer import Layer
from corelm.ops.layout import BatchLayout
from corelm.ops.linear import FusedLinear, Linear
from corelm.ops.rotary import RotaryEmbedding


class LlamaAttention(Layer):
    def __init__(self, config: ModelConfig, ops: OpConfig, qkv_bias: bool, o_bias: bool) -> None:
        hidden, head_size = config.hidden_size, config.head_size
        q_size, kv_size = config.num_heads * head_size, config.num_kv_heads * head_size
        self.qkv_proj = FusedLinear(
            ops, hidden, qkv_bias, q_proj=q_size, k_proj=kv_size, v_proj=kv_size
        )
        self.rotary_emb = RotaryEmbedding(ops, head_size, config.rope)
        self.attn = PagedAttention(ops, config.num_kv_heads, head_size, window=config.window)
        self.o_proj = Linear(ops, q_size, hidden, o_bias)
        self.head_size = head_size

    def forward(self, x: Tensor, layout: BatchLayout) -> Tensor:
        q, k, v = self.qkv_proj.heads(x, self.head_size)
        q, k = self.rotary_emb(q, k, layout.positions, layout.text_lengths)
        return self.o_proj(self.attn(q, k, v, layout))


@CausalLM.register("llama")
class Llama(Qwen3):
    architectures = {"LlamaForCausalLM"}
    implemented_keys = {"hidden_act", "attention_bias", "mlp_bias"}
    harmless_keys = {"pretraining_tp"}

    def decoder_layer(self, config: ModelConfig, ops: OpConfig) -> Layer:
        bias = config.source.attention_bias
        mlp = SwiGLU(config, ops, config.source.mlp_bias)
        return DecoderLayer(config, ops, LlamaAttention(config, ops, bias, bias), mlp)
