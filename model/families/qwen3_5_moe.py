"""Qwen3.5's MoE: routed experts, and a shared one with a gate, in place of the MLP."""

from dataclasses import replace

from torch import Tensor

from corelm.configs.model import ModelConfig, require_positive
from corelm.configs.ops import OpConfig
from corelm.model.families.qwen3 import SwiGLU
from corelm.model.families.qwen3_5 import Qwen3_5
from corelm.model.families.qwen3_moe import EXPERT_KEYS, TRAINING_KEYS, SparseMoE
from corelm.model.layers import CausalLM
from corelm.ops.experts import Router
from corelm.ops.gates import SigmoidAndMul
from corelm.ops.layer import Layer


class SharedExpertMoE(SparseMoE):
    def __init__(self, config: ModelConfig, ops: OpConfig) -> None:
        super().__init__(config, ops, renormalize=True)
        require_positive(config.source, "shared_expert_intermediate_size")
        width = config.source.shared_expert_intermediate_size
        self.shared_expert = SwiGLU(replace(config, intermediate_size=width), ops)
        self.shared_expert_gate = Router(ops, config.hidden_size, 1)
        self.apply_gate = SigmoidAndMul(ops)

    def forward(self, x: Tensor) -> Tensor:
        shared = self.apply_gate(self.shared_expert(x), self.shared_expert_gate(x).expand_as(x))
        return self.experts(x, self.gate(x), shared)


@CausalLM.register("qwen3_5_moe", "qwen3_5_moe_text")
class Qwen3_5MoE(Qwen3_5):
    architectures = {"Qwen3_5MoeForConditionalGeneration", "Qwen3_5MoeForCausalLM"}
    implemented_keys = {*Qwen3_5.implemented_keys, *EXPERT_KEYS, "shared_expert_intermediate_size"}
    harmless_keys = TRAINING_KEYS

    def mlp(self, config: ModelConfig, ops: OpConfig) -> Layer:
        return SharedExpertMoE(config, ops)
