"""Qwen3.5's multi-token head: one layer of full attention, under the model's own vocabulary."""

from copy import copy
from dataclasses import replace

from torch import Tensor

from corelm.configs.errors import not_implemented
from corelm.configs.model import ModelConfig
from corelm.configs.ops import OpConfig
from corelm.model.drafters.base import DraftHead
from corelm.model.families.qwen3 import SwiGLU
from corelm.model.families.qwen3_5 import HybridLayer
from corelm.model.families.qwen3_5_moe import SharedExpertMoE
from corelm.ops.layout import BatchLayout
from corelm.ops.linear import FusedLinear
from corelm.ops.scaling import GemmaRMSNorm

MLPS = {"qwen3_5_text": SwiGLU, "qwen3_5_moe_text": SharedExpertMoE}  # by model_type


class Qwen3_5Head(DraftHead):
    has_cache, has_vocabulary = True, False
    tensor_prefixes = ("mtp",)
    skipped_tensors = ("model.", "lm_head.")

    def __init__(self, config: ModelConfig, ops: OpConfig) -> None:
        if (count := getattr(config.source, "mtp_num_hidden_layers", 1)) != 1:
            raise not_implemented(f"mtp_num_hidden_layers {count}")
        hidden, own = config.hidden_size, replace(config, layer_types=("full_attention",))
        self.vocab_size = config.vocab_size
        self.pre_fc_norm_embedding = GemmaRMSNorm(ops, hidden, config.norm_eps)
        self.pre_fc_norm_hidden = GemmaRMSNorm(ops, hidden, config.norm_eps)
        self.projection = FusedLinear(ops, 2 * hidden, fc=hidden)
        self.layers = [HybridLayer(own, ops, MLPS[config.source.model_type](own, ops))]
        self.norm = GemmaRMSNorm(ops, hidden, config.norm_eps)

    def join(self, embeddings: Tensor, states: Tensor) -> Tensor:
        return super().join(self.pre_fc_norm_embedding(embeddings), self.pre_fc_norm_hidden(states))

    def store(self, layout: BatchLayout) -> None:
        [layer] = self.layers
        assert isinstance(layer, HybridLayer)
        # Attention stores before it attends, which a window of one token makes nearly free.
        writer = copy(layer.self_attn)
        writer.attn = copy(writer.attn)
        writer.attn.window = 1
        x = self.projection(self._joined[: len(layout.positions)])
        writer(layer.input_layernorm(x), layout)
