"""Gemma 3's text model: norms on both sides of each block, and a window in most layers."""

from torch import Tensor

from corelm.configs.errors import not_implemented
from corelm.configs.model import ModelConfig, require_positive
from corelm.configs.ops import OpConfig
from corelm.model.families.qwen3 import Qwen3Attention
from corelm.model.layers import ALL_ROWS, CausalLM, Rows, Stream
from corelm.ops.gates import GeluAndMul
from corelm.ops.layer import Layer
from corelm.ops.layout import BatchLayout
from corelm.ops.linear import FusedLinear, Linear
from corelm.ops.scaling import GemmaRMSNorm, ScaledEmbedding
from corelm.ops.vocabulary import VocabHead

VISION = ("vision_tower.", "multi_modal_projector.")


class Gemma3Attention(Qwen3Attention):
    def __init__(self, config: ModelConfig, ops: OpConfig) -> None:
        super().__init__(config, ops)
        self.q_norm = GemmaRMSNorm(ops, config.head_size, config.norm_eps)
        self.k_norm = GemmaRMSNorm(ops, config.head_size, config.norm_eps)
        self.attn.scale = config.source.query_pre_attn_scalar**-0.5


class GeGLU(Layer):
    def __init__(self, config: ModelConfig, ops: OpConfig) -> None:
        config.require("hidden_activation", "gelu_pytorch_tanh", "gelu_new")
        hidden, width = config.hidden_size, config.intermediate_size
        self.gate_up_proj = FusedLinear(ops, hidden, gate_proj=width, up_proj=width)
        self.act_fn = GeluAndMul(ops)
        self.down_proj = Linear(ops, width, hidden)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(self.act_fn(self.gate_up_proj(x)))


class Gemma3Layer(Layer):
    def __init__(self, config: ModelConfig, ops: OpConfig) -> None:
        self.input_layernorm = GemmaRMSNorm(ops, config.hidden_size, config.norm_eps)
        self.self_attn = Gemma3Attention(config, ops)
        self.post_attention_layernorm = GemmaRMSNorm(ops, config.hidden_size, config.norm_eps)
        self.pre_feedforward_layernorm = GemmaRMSNorm(ops, config.hidden_size, config.norm_eps)
        self.mlp = GeGLU(config, ops)
        self.post_feedforward_layernorm = GemmaRMSNorm(ops, config.hidden_size, config.norm_eps)

    def forward(
        self, x: Tensor, residual: Tensor, layout: BatchLayout, rows: Rows = ALL_ROWS
    ) -> Stream:
        x, residual = self.input_layernorm(x, residual)
        x = self.post_attention_layernorm(self.self_attn(x, layout)[rows])
        x, residual = self.pre_feedforward_layernorm(x, residual[rows])
        return self.post_feedforward_layernorm(self.mlp(x)), residual


@CausalLM.register("gemma3", "gemma3_text")
class Gemma3(CausalLM):
    architectures = {"Gemma3ForConditionalGeneration", "Gemma3ForCausalLM"}
    implemented_keys = {"hidden_activation", "attention_bias", "query_pre_attn_scalar"}
    implemented_keys |= {"use_bidirectional_attention"}
    tensor_prefixes = ("language_model.model", "model.language_model", "model")
    skipped_tensors = (*VISION, *(f"model.{part}" for part in VISION))

    def __init__(self, config: ModelConfig, ops: OpConfig) -> None:
        config.require("use_bidirectional_attention", False, None)
        require_positive(config.source, "query_pre_attn_scalar")
        if config.source.rope_parameters.keys() - self.layer_types:
            raise not_implemented("RoPE settings outside full_attention and sliding_attention")
        vocab_size, hidden = config.vocab_size, config.hidden_size
        self.embed_tokens = ScaledEmbedding(ops, vocab_size, hidden, hidden**0.5)
        self.layers = [Gemma3Layer(own, ops) for own in config.layer_configs()]
        self.norm = GemmaRMSNorm(ops, hidden, config.norm_eps)
        self.lm_head = VocabHead(ops, vocab_size, hidden)
