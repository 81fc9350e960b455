"""Mistral: Llama's architecture, without biases, and with an optional sliding window."""

from corelm.configs.model import ModelConfig
from corelm.configs.ops import OpConfig
from corelm.model.families.llama import Llama, LlamaAttention
from corelm.model.families.qwen3 import DecoderLayer, SwiGLU
from corelm.model.layers import CausalLM
from corelm.ops.layer import Layer


@CausalLM.register("mistral", "ministral")
class Mistral(Llama):
    architectures = {"MistralForCausalLM", "MinistralForCausalLM"}
    implemented_keys = {"hidden_act"}

    def decoder_layer(self, config: ModelConfig, ops: OpConfig) -> Layer:
        attention = LlamaAttention(config, ops, qkv_bias=False, o_bias=False)
        return DecoderLayer(config, ops, attention, SwiGLU(config, ops))
