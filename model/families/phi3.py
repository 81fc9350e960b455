"""Phi-3 and Phi-4: Llama's architecture, stored with fused projections, and often with LongRoPE."""

from corelm.configs.model import ModelConfig
from corelm.configs.ops import OpConfig
from corelm.model.families.llama import Llama, LlamaAttention
from corelm.model.families.qwen3 import DecoderLayer, SwiGLU
from corelm.model.layers import CausalLM
from corelm.ops.layer import Layer
from corelm.ops.linear import FusedLinear


class Phi3Attention(LlamaAttention):
    def __init__(self, config: ModelConfig, ops: OpConfig) -> None:
        super().__init__(config, ops, qkv_bias=False, o_bias=False)
        widths = self.qkv_proj.widths
        self.qkv_proj = FusedLinear(ops, config.hidden_size, qkv_proj=sum(widths))
        self.qkv_proj.widths = widths


class Phi3MLP(SwiGLU):
    def __init__(self, config: ModelConfig, ops: OpConfig) -> None:
        super().__init__(config, ops)
        width = 2 * config.intermediate_size
        self.gate_up_proj = FusedLinear(ops, config.hidden_size, gate_up_proj=width)


@CausalLM.register("phi3")
class Phi3(Llama):
    architectures = {"Phi3ForCausalLM"}
    implemented_keys = {"hidden_act", "original_max_position_embeddings", "partial_rotary_factor"}
    harmless_keys = {"resid_pdrop", "embd_pdrop"}

    def decoder_layer(self, config: ModelConfig, ops: OpConfig) -> Layer:
        return DecoderLayer(config, ops, Phi3Attention(config, ops), Phi3MLP(config, ops))
