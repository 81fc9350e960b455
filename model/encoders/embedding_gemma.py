"""EmbeddingGemma: Gemma 3's layers, with attention in both directions."""

from typing import Any

import torch
from torch import Tensor

from corelm.configs.model import ModelConfig, require_positive
from corelm.configs.ops import OpConfig
from corelm.model.encoders.base import Batch, Encoder, State
from corelm.model.families.gemma3 import Gemma3, Gemma3Layer
from corelm.ops.encoding import BidirectionalAttention
from corelm.ops.scaling import GemmaRMSNorm, ScaledEmbedding


class EmbeddingGemmaLayer(Gemma3Layer):
    def __init__(self, config: ModelConfig, ops: OpConfig) -> None:
        super().__init__(config, ops)
        attention: Any = self.self_attn
        attention.attn = BidirectionalAttention(ops, attention.attn.scale, config.window)


@Encoder.register("gemma3_text")
class EmbeddingGemma(Encoder):
    known_keys, eps_key = Gemma3.implemented_keys, "rms_norm_eps"

    def __init__(self, config: ModelConfig, ops: OpConfig) -> None:
        require_positive(config.source, "query_pre_attn_scalar")
        hidden = config.hidden_size
        self.embed_tokens = ScaledEmbedding(ops, config.vocab_size, hidden, hidden**0.5)
        self.layers = [EmbeddingGemmaLayer(own, ops) for own in config.layer_configs()]
        self.norm = GemmaRMSNorm(ops, hidden, config.norm_eps)

    @classmethod
    def claims(cls, raw: dict[str, Any]) -> bool:
        return bool(raw.get("use_bidirectional_attention"))

    def embed(self, batch: Batch) -> State:
        x = self.embed_tokens(batch.token_ids)
        return x, torch.zeros_like(x)

    def finish(self, *state: Tensor) -> Tensor:
        return self.norm(*state)[0]
