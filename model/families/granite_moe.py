"""Granite MoE, and Granite 4 without Mamba layers: experts, a shared MLP, or both."""

from torch import Tensor

from corelm.configs.model import ModelConfig, require_positive
from corelm.configs.ops import OpConfig
from corelm.model.families.granite import FACTORS, Granite, GraniteLayer
from corelm.model.families.qwen3_moe import TRAINING_KEYS, declare_experts
from corelm.model.layers import ALL_ROWS, CausalLM, Rows, Stream
from corelm.ops.activation import SiluAndMul
from corelm.ops.experts import NO_ADDEND, Router, Rule
from corelm.ops.layer import Layer
from corelm.ops.layout import BatchLayout
from corelm.ops.linear import FusedLinear, Linear

EXPERT_KEYS = ("intermediate_size", "num_local_experts", "num_experts_per_tok")
MAMBA_KEYS = "n_heads n_groups d_state d_head d_conv expand chunk_size conv_bias proj_bias"


class SharedMLP(Layer):
    def __init__(self, config: ModelConfig, ops: OpConfig) -> None:
        require_positive(config.source, "shared_intermediate_size")
        hidden, width = config.hidden_size, config.source.shared_intermediate_size
        self.gate_up_proj = FusedLinear(ops, hidden, input_linear=2 * width)
        self.act_fn = SiluAndMul(ops)
        self.output_linear = Linear(ops, width, hidden)

    def forward(self, x: Tensor) -> Tensor:
        return self.output_linear(self.act_fn(self.gate_up_proj(x)))


class GraniteExperts(Layer):
    def __init__(self, config: ModelConfig, ops: OpConfig) -> None:
        self.experts = declare_experts(config, ops, EXPERT_KEYS, Rule())
        self.router = Router(ops, config.hidden_size, self.experts.count)

    def forward(self, x: Tensor, addend: Tensor) -> Tensor:
        return self.experts(x, self.router(x), addend)


class GraniteMoELayer(GraniteLayer):
    def __init__(self, config: ModelConfig, ops: OpConfig) -> None:
        config.require("hidden_act", "silu", "swish")
        source, is_granite_4 = config.source, config.source.model_type == "granitemoehybrid"
        has_rope = not is_granite_4 or source.position_embedding_type == "rope"
        super().__init__(config, ops, Layer(), has_rope)
        del self.mlp
        has_shared = is_granite_4 or (
            source.model_type != "granitemoe" and source.shared_intermediate_size
        )
        has_experts = source.num_local_experts or not is_granite_4
        self.shared_mlp = SharedMLP(config, ops) if has_shared else None
        self.block_sparse_moe = GraniteExperts(config, ops) if has_experts else None

    def forward(
        self, x: Tensor, residual: Tensor, layout: BatchLayout, rows: Rows = ALL_ROWS
    ) -> Stream:
        x, residual = self.input_layernorm(x, residual)
        x = self.scale(self.self_attn(x, layout))
        x, residual = self.post_attention_layernorm(x[rows], residual[rows])
        shared = self.shared_mlp(x) if self.shared_mlp else NO_ADDEND
        x = self.block_sparse_moe(x, shared) if self.block_sparse_moe else shared
        return self.scale(x), residual


@CausalLM.register("granitemoe", "granitemoeshared", "granitemoehybrid")
class GraniteMoE(Granite):
    architectures = {f"GraniteMoe{kind}ForCausalLM" for kind in ("", "Shared", "Hybrid")}
    implemented_keys = {"hidden_act", "attention_bias", *FACTORS, *EXPERT_KEYS}
    implemented_keys |= {"shared_intermediate_size", "position_embedding_type"}
    harmless_keys = {*TRAINING_KEYS, "time_step_limit", *(f"mamba_{k}" for k in MAMBA_KEYS.split())}
    layer_types = {"full_attention"}

    def decoder_layer(self, config: ModelConfig, ops: OpConfig) -> Layer:
        return GraniteMoELayer(config, ops)
