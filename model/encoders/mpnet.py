"""MPNet: RoBERTa without token types, and with a learned bias for the distance of two tokens."""

import math
from typing import Any

import torch
from torch import Tensor

from corelm.configs.model import ModelConfig
from corelm.configs.ops import OpConfig
from corelm.model.encoders.base import Encoder
from corelm.model.encoders.bert import Bert, BertLayer
from corelm.model.encoders.roberta import Roberta
from corelm.ops.encoding import BidirectionalAttention

BUCKETS, REACH = 32, 128  # transformers uses these whatever the config says


class RelativeAttention(BidirectionalAttention):
    """Half of the buckets are for each direction. Of those, half are for one distance each, and
    the others grow geometrically."""

    def __init__(self, config: ModelConfig, ops: OpConfig) -> None:
        super().__init__(ops, config.head_size**-0.5)
        config.require("relative_attention_num_buckets", BUCKETS)
        name = "encoder.relative_attention_bias.weight"
        self.declare("table", BUCKETS, config.num_heads, name=name)

    def load(self, table: Tensor) -> None:
        distances, exact = torch.arange(-REACH, REACH + 1), BUCKETS // 4
        sizes = distances.abs()
        steps = (sizes.clamp(min=exact) / exact).log() / math.log(REACH / exact) * exact
        buckets = torch.where(sizes < exact, sizes, exact + steps.long().clamp(max=exact - 1))
        self.bias = table[buckets + (distances < 0) * 2 * exact].float().T.contiguous()


class MPNetLayer(BertLayer):
    names = "attn.q", "attn.k", "attn.v", "attn.o", "LayerNorm"

    def __init__(self, config: ModelConfig, ops: OpConfig) -> None:
        super().__init__(config, ops)
        self.attn = RelativeAttention(config, ops)


@Encoder.register("mpnet")
class MPNet(Roberta):
    known_keys = {*Bert.known_keys, "relative_attention_num_buckets"}
    layer_class, has_token_types = MPNetLayer, False

    @classmethod
    def padding_id(cls, source: Any) -> int:
        return 1
