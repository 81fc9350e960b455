"""RoBERTa and XLM-RoBERTa: BERT, with positions that count on from the padding token's id."""

from typing import Any

import torch

from corelm.configs.model import ModelConfig
from corelm.configs.ops import OpConfig
from corelm.model.encoders.base import Batch, Encoder, State
from corelm.model.encoders.bert import Bert


@Encoder.register("roberta", "xlm-roberta", "camembert")
class Roberta(Bert):
    classifier_names = "classifier.dense", "classifier.out_proj"

    def __init__(self, config: ModelConfig, ops: OpConfig) -> None:
        super().__init__(config, ops)
        self.pad_id = self.padding_id(config.source)

    @classmethod
    def padding_id(cls, source: Any) -> int:
        return int(source.pad_token_id)

    @classmethod
    def most_tokens(cls, source: Any) -> int:
        return super().most_tokens(source) - cls.padding_id(source) - 1

    def embed(self, batch: Batch) -> State:
        """As in transformers, a padding token that a text spells out takes no position."""
        is_word = (batch.token_ids != self.pad_id).int()
        counts = is_word.cumsum(0)
        firsts = torch.arange(len(counts)) - batch.layout.positions
        positions = (counts - (counts - is_word)[firsts]) * is_word + self.pad_id
        return (self.embeddings(batch, positions),)
