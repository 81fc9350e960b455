"""gpt-oss: attention with sinks and a window in every other layer, and experts with biases."""

from torch import Tensor

from corelm.configs.model import ModelConfig, require_positive
from corelm.configs.ops import OpConfig
from corelm.model.families.llama import LlamaAttention
from corelm.model.families.qwen3 import DecoderLayer, Qwen3
from corelm.model.families.qwen3_moe import TRAINING_KEYS, declare_experts
from corelm.model.layers import CausalLM
from corelm.ops.attention_variants import SinkAttention
from corelm.ops.experts import Gate, Router, Rule
from corelm.ops.layer import Layer

EXPERT_KEYS = ("intermediate_size", "num_local_experts", "num_experts_per_tok")


class GptOssMLP(Layer):
    def __init__(self, config: ModelConfig, ops: OpConfig) -> None:
        source, hidden = config.source, config.hidden_size
        require_positive(source, "swiglu_alpha", "swiglu_limit")
        rule = Rule(gate=Gate.CLAMPED_SILU, alpha=source.swiglu_alpha, limit=source.swiglu_limit)
        self.experts = experts = declare_experts(config, ops, EXPERT_KEYS, rule)
        count = experts.count
        experts.declare("gate_up_bias", count, 2 * experts.width, name="{self}.gate_up_proj_bias")
        experts.declare("down_bias", count, hidden, name="{self}.down_proj_bias")
        self.router = Router(ops, hidden, count, bias=True)

    def forward(self, x: Tensor) -> Tensor:
        return self.experts(x, self.router(x))


@CausalLM.register("gpt_oss")
class GptOss(Qwen3):
    architectures = {"GptOssForCausalLM"}
    implemented_keys = {"attention_bias", "swiglu_alpha", "swiglu_limit", *EXPERT_KEYS}
    harmless_keys = {"hidden_act", *TRAINING_KEYS}  # transformers does not read the first either

    def decoder_layer(self, config: ModelConfig, ops: OpConfig) -> Layer:
        bias, heads = config.source.attention_bias, (config.num_heads, config.num_kv_heads)
        attention = LlamaAttention(config, ops, bias, bias)
        attention.attn = SinkAttention(ops, *heads, config.head_size, config.window)
        return DecoderLayer(config, ops, attention, GptOssMLP(config, ops))
