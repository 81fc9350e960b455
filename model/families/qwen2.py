"""Qwen2 and Qwen2.5: Llama's architecture, with biases on the queries, keys and values alone."""

from corelm.configs.model import ModelConfig
from corelm.configs.ops import OpConfig
from corelm.model.families.llama import LlamaAttention
from corelm.model.families.qwen3 import DecoderLayer, Qwen3, SwiGLU
from corelm.model.layers import CausalLM
from corelm.ops.layer import Layer


@CausalLM.register("qwen2")
class Qwen2(Qwen3):
    architectures = {"Qwen2ForCausalLM"}
    implemented_keys = {"hidden_act"}

    def decoder_layer(self, config: ModelConfig, ops: OpConfig) -> Layer:
        attention = LlamaAttention(config, ops, qkv_bias=True, o_bias=False)
        return DecoderLayer(config, ops, attention, SwiGLU(config, ops))
