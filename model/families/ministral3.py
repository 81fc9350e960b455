"""Ministral 3's attention, whose queries grow with the logarithm of their position."""

from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor

from corelm.configs.errors import StartError, not_implemented
from corelm.configs.model import ModelConfig, require_positive
from corelm.configs.ops import OpConfig
from corelm.model.families.llama import LlamaAttention
from corelm.ops.layout import BatchLayout
from corelm.ops.rotary import RotaryEmbedding

KEYS = "llama_4_scaling_beta", "original_max_position_embeddings"
_tables: WeakValueDictionary[object, Tensor] = WeakValueDictionary()  # layers share theirs


class GrowingRotary(RotaryEmbedding):
    """Its table has the factor 1 + beta * log(1 + position // period) in it."""

    def __init__(self, config: ModelConfig, ops: OpConfig) -> None:
        super().__init__(ops, config.head_size, config.rope)
        settings = {key: config.source.rope_parameters.get(key) for key in KEYS}
        if not all(isinstance(value, int | float) for value in settings.values()):
            raise StartError(f"config.json: rope_parameters needs {' and '.join(KEYS)}")
        require_positive(settings, KEYS[1])
        self.beta, self.period = settings.values()

    def load(self) -> None:
        super().load()
        if (table := _tables.get(key := (self.rope, self.beta, self.period))) is None:
            periods = np.arange(len(self.cos_sin)) // self.period
            factors = torch.from_numpy(1 + self.beta * np.log1p(periods)).float()
            table = _tables[key] = self.cos_sin * factors[:, None]
        self.cos_sin = table


class Ministral3Attention(LlamaAttention):
    def __init__(self, config: ModelConfig, ops: OpConfig) -> None:
        super().__init__(config, ops, qkv_bias=False, o_bias=False)
        if config.rope.short_length:
            raise not_implemented("rope_type longrope")
        self.query_rotary_emb = GrowingRotary(config, ops)

    def forward(self, x: Tensor, layout: BatchLayout) -> Tensor:
        q, k, v = self.qkv_proj.heads(x, self.head_size)
        places = layout.positions, layout.text_lengths
        q = self.query_rotary_emb(q, k[:, :0], *places)[0]
        k = self.rotary_emb(k, k[:, :0], *places)[0]
        return self.o_proj(self.attn(q, k, v, layout))
