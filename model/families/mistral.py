"""Mistral: Llama's architecture, without biases, and with an optional sliding window."""

from corelm.configs.model import ModelConfig
from corelm.configs.ops import OpConfig
from corelm.model.families.gemma3 import Gemma3
from corelm.model.families.llama import Llama, LlamaAttention
from corelm.model.families.ministral3 import Ministral3Attention
from corelm.model.families.qwen3 import DecoderLayer, SwiGLU
from corelm.model.layers import CausalLM
from corelm.ops.layer import Layer


@CausalLM.register("mistral", "ministral", "ministral3", "mistral3")
class Mistral(Llama):
    architectures = {
        "MistralForCausalLM",
        "MinistralForCausalLM",
        "Ministral3ForCausalLM",
        "Mistral3ForConditionalGeneration",
    }
    implemented_keys = {"hidden_act"}
    tensor_prefixes, skipped_tensors = Gemma3.tensor_prefixes, Gemma3.skipped_tensors  # as LLaVA's

    def decoder_layer(self, config: ModelConfig, ops: OpConfig) -> Layer:
        config.require("model_type", "mistral", "ministral", "ministral3")  # inside mistral3
        if config.source.model_type == "ministral3":
            return DecoderLayer(config, ops, Ministral3Attention(config, ops), SwiGLU(config, ops))
        attention = LlamaAttention(config, ops, qkv_bias=False, o_bias=False)
        return DecoderLayer(config, ops, attention, SwiGLU(config, ops))
