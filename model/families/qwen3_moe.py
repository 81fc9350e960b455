"""Qwen3-MoE: Qwen3 with a mixture of experts in place of the MLP."""

from collections.abc import Sequence

from torch import Tensor

from corelm.configs.errors import StartError
from corelm.configs.model import ModelConfig, require_positive
from corelm.configs.ops import OpConfig
from corelm.model.families.qwen3 import DecoderLayer, Qwen3, Qwen3Attention, SwiGLU
from corelm.model.layers import CausalLM
from corelm.ops.experts import Experts, Router, Rule
from corelm.ops.layer import Layer

EXPERT_KEYS = ("moe_intermediate_size", "num_experts", "num_experts_per_tok")
TRAINING_KEYS = {"output_router_logits", "router_aux_loss_coef"}


def declare_experts(config: ModelConfig, ops: OpConfig, keys: Sequence[str], rule: Rule) -> Experts:
    """`keys` are config.json's for an expert's width, their number, and how many a token takes."""
    sizes = {key: getattr(config.source, key) or 0 for key in keys}
    require_positive(sizes, *keys)
    width, count, top_k = sizes.values()
    if top_k > count:
        raise StartError(f"config.json: {keys[2]} must not exceed {keys[1]}")
    return Experts(ops, config.hidden_size, width, count, top_k, rule)


class SparseMoE(Layer):
    def __init__(self, config: ModelConfig, ops: OpConfig, renormalize: bool) -> None:
        config.require("hidden_act", "silu", "swish")
        self.experts = declare_experts(config, ops, EXPERT_KEYS, Rule(renormalize))
        self.gate = Router(ops, config.hidden_size, self.experts.count)

    def forward(self, x: Tensor) -> Tensor:
        return self.experts(x, self.gate(x))


@CausalLM.register("qwen3_moe")
class Qwen3MoE(Qwen3):
    architectures = {"Qwen3MoeForCausalLM"}
    implemented_keys = {*Qwen3.implemented_keys, *EXPERT_KEYS}
    implemented_keys |= {"norm_topk_prob", "decoder_sparse_step", "mlp_only_layers"}
    harmless_keys = Qwen3.harmless_keys | TRAINING_KEYS

    def decoder_layer(self, config: ModelConfig, ops: OpConfig) -> Layer:
        require_positive(config.source, "decoder_sparse_step")
        source = config.source
        is_skipped = (config.layer + 1) % source.decoder_sparse_step
        is_dense = is_skipped or config.layer in source.mlp_only_layers or not source.num_experts
        mlp = SwiGLU(config, ops) if is_dense else SparseMoE(config, ops, source.norm_topk_prob)
        return DecoderLayer(config, ops, Qwen3Attention(config, ops), mlp)
