"""OLMo 2 and 3: a norm after each block and none before, and QK-norm across all heads."""

from torch import Tensor

from corelm.configs.model import ModelConfig
from corelm.configs.ops import OpConfig
from corelm.model.families.llama import LlamaAttention
from corelm.model.families.qwen3 import Qwen3, SwiGLU
from corelm.model.layers import ALL_ROWS, CausalLM, Rows, Stream
from corelm.ops.elementwise import Add
from corelm.ops.layer import Layer
from corelm.ops.layout import BatchLayout
from corelm.ops.norms import RMSNorm


class OlmoAttention(LlamaAttention):
    def __init__(self, config: ModelConfig, ops: OpConfig) -> None:
        super().__init__(config, ops, config.source.attention_bias, config.source.attention_bias)
        self.q_norm = RMSNorm(ops, config.num_heads * config.head_size, config.norm_eps)
        self.k_norm = RMSNorm(ops, config.num_kv_heads * config.head_size, config.norm_eps)

    def forward(self, x: Tensor, layout: BatchLayout) -> Tensor:
        q, k, v = self.qkv_proj.split(x)
        parts = self.q_norm(q), self.k_norm(k), v
        q, k, v = (part.unfold(1, self.head_size, self.head_size) for part in parts)
        q, k = self.rotary_emb(q, k, layout.positions, layout.text_lengths)
        return self.o_proj(self.attn(q, k, v, layout))


class OlmoLayer(Layer):
    def __init__(self, config: ModelConfig, ops: OpConfig) -> None:
        self.add = Add(ops)
        self.self_attn = OlmoAttention(config, ops)
        self.post_attention_layernorm = RMSNorm(ops, config.hidden_size, config.norm_eps)
        self.mlp = SwiGLU(config, ops)
        self.post_feedforward_layernorm = RMSNorm(ops, config.hidden_size, config.norm_eps)

    def forward(
        self, x: Tensor, residual: Tensor, layout: BatchLayout, rows: Rows = ALL_ROWS
    ) -> Stream:
        x = self.add(x, residual)
        x = self.add(x[rows], self.post_attention_layernorm(self.self_attn(x, layout)[rows]))
        return self.post_feedforward_layernorm(self.mlp(x)), x


@CausalLM.register("olmo2", "olmo3")
class Olmo(Qwen3):
    architectures = {"Olmo2ForCausalLM", "Olmo3ForCausalLM"}

    def decoder_layer(self, config: ModelConfig, ops: OpConfig) -> Layer:
        return OlmoLayer(config, ops)
