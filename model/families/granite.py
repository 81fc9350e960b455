"""Granite: Llama's architecture, with constant factors on embeddings, scores, blocks and logits."""

from torch import Tensor

from corelm.configs.model import ModelConfig, require_positive
from corelm.configs.ops import OpConfig
from corelm.model.families.llama import Llama, LlamaAttention
from corelm.model.families.qwen3 import DecoderLayer, SwiGLU
from corelm.model.families.smollm3 import NoPEAttention
from corelm.model.layers import ALL_ROWS, CausalLM, Rows, Stream
from corelm.ops.layer import Layer
from corelm.ops.layout import BatchLayout
from corelm.ops.scaling import Scale, ScaledEmbedding, ScaledRMSNorm
from corelm.ops.vocabulary import VocabHead

FACTORS = ("embedding_multiplier", "attention_multiplier", "residual_multiplier", "logits_scaling")


class GraniteLayer(DecoderLayer):
    def __init__(
        self, config: ModelConfig, ops: OpConfig, mlp: Layer, has_rope: bool = True
    ) -> None:
        source, bias = config.source, config.source.attention_bias
        attention = (LlamaAttention if has_rope else NoPEAttention)(config, ops, bias, bias)
        attention.attn.scale = float(source.attention_multiplier)
        super().__init__(config, ops, attention, mlp)
        self.scale = Scale(ops, source.residual_multiplier)

    def forward(
        self, x: Tensor, residual: Tensor, layout: BatchLayout, rows: Rows = ALL_ROWS
    ) -> Stream:
        x, residual = self.input_layernorm(x, residual)
        x = self.scale(self.self_attn(x, layout))
        x, residual = self.post_attention_layernorm(x[rows], residual[rows])
        return self.scale(self.mlp(x)), residual


@CausalLM.register("granite")
class Granite(CausalLM):
    architectures = {"GraniteForCausalLM"}
    implemented_keys = {*Llama.implemented_keys, *FACTORS}

    def __init__(self, config: ModelConfig, ops: OpConfig) -> None:
        require_positive(config.source, *FACTORS)
        source, vocab_size, hidden = config.source, config.vocab_size, config.hidden_size
        self.embed_tokens = ScaledEmbedding(ops, vocab_size, hidden, source.embedding_multiplier)
        self.layers = [self.decoder_layer(own, ops) for own in config.layer_configs()]
        # Dividing the head's input is dividing the logits.
        self.norm = ScaledRMSNorm(ops, hidden, config.norm_eps, 1 / source.logits_scaling)
        self.lm_head = VocabHead(ops, vocab_size, hidden)

    def decoder_layer(self, config: ModelConfig, ops: OpConfig) -> Layer:
        return GraniteLayer(config, ops, SwiGLU(config, ops, config.source.mlp_bias))
