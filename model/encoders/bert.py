"""BERT: learned positions and token types, and a norm after each block."""

from typing import ClassVar

from torch import Tensor

from corelm.configs.errors import not_implemented
from corelm.configs.model import ModelConfig
from corelm.configs.ops import OpConfig
from corelm.model.encoders.base import Batch, Encoder, ExactLinear, State, activation, named, rooted
from corelm.model.layers import Rows
from corelm.ops.encoding import Activation, BidirectionalAttention, LayerNorm
from corelm.ops.layer import Layer
from corelm.ops.layout import BatchLayout
from corelm.ops.linear import FusedLinear, Linear
from corelm.ops.vocabulary import Embedding


class BertLayer(Layer):
    # In the checkpoint, under `attention`: query, key, value, output and norm.
    names = "self.query", "self.key", "self.value", "output.dense", "output.LayerNorm"

    def __init__(self, config: ModelConfig, ops: OpConfig) -> None:
        hidden, width, eps = config.hidden_size, config.intermediate_size, config.norm_eps
        *qkv, output, norm = (f"attention.{name}" for name in self.names)
        self.qkv_proj = FusedLinear(ops, hidden, True, **dict.fromkeys(qkv, hidden))
        self.attn = BidirectionalAttention(ops, config.head_size**-0.5)
        self.o_proj = named(output, Linear(ops, hidden, hidden, True))
        self.attn_norm = named(norm, LayerNorm(ops, hidden, eps))
        self.up_proj = named("intermediate.dense", Linear(ops, hidden, width, True))
        self.act_fn = activation(config, ops, "hidden_act")
        self.down_proj = named("output.dense", Linear(ops, width, hidden, True))
        self.mlp_norm = named("output.LayerNorm", LayerNorm(ops, hidden, eps))
        self.head_size = config.head_size

    def forward(self, x: Tensor, layout: BatchLayout, rows: Rows) -> State:
        attended = self.attn(*self.qkv_proj.heads(x, self.head_size), layout)
        x = self.attn_norm(self.o_proj(attended[rows]), x[rows])
        return (self.mlp_norm(self.down_proj(self.act_fn(self.up_proj(x))), x),)


class BertEmbeddings(Layer):
    positions: Tensor
    types: Tensor

    def __init__(self, config: ModelConfig, ops: OpConfig, type_count: int) -> None:
        hidden, length = config.hidden_size, config.source.max_position_embeddings
        self.word_embeddings = Embedding(config.vocab_size, hidden)
        self.declare("positions", length, hidden, name="{self}.position_embeddings.weight")
        if type_count:
            self.declare("types", type_count, hidden, name="{self}.token_type_embeddings.weight")
        self.norm = named("LayerNorm", LayerNorm(ops, hidden, config.norm_eps))
        self.type_count = type_count

    def forward(self, batch: Batch, positions: Tensor) -> Tensor:
        x = self.word_embeddings(batch.token_ids)
        if self.type_count:
            x = x + self.types.index_select(0, batch.token_types)
        return self.norm(x, self.positions.index_select(0, positions))


@Encoder.register("bert")
class Bert(Encoder):
    known_keys = {"hidden_act", "type_vocab_size", "classifier_dropout"}
    known_keys |= {"hidden_dropout_prob", "attention_probs_dropout_prob"}
    eps_key, layers_name = "layer_norm_eps", "encoder.layer"
    layer_class: ClassVar[type[BertLayer]] = BertLayer
    has_token_types = True
    classifier_names = "pooler.dense", "classifier"

    def __init__(self, config: ModelConfig, ops: OpConfig) -> None:
        if (kind := getattr(config.source, "position_embedding_type", None)) not in (
            None,
            "absolute",
        ):
            raise not_implemented(f"position_embedding_type {kind}")
        type_count = config.source.type_vocab_size if self.has_token_types else 0
        self.embeddings = BertEmbeddings(config, ops, type_count)
        self.layers = [self.layer_class(config, ops) for _ in config.layer_types]

    def embed(self, batch: Batch) -> State:
        return (self.embeddings(batch, batch.layout.positions),)

    def classifier(self, config: ModelConfig, ops: OpConfig) -> list[Layer]:
        hidden, (first, second) = config.hidden_size, self.classifier_names
        dense = rooted(first, ExactLinear(ops, hidden, hidden, True))
        return [dense, Activation(ops, "tanh"), rooted(second, ExactLinear(ops, hidden, 1, True))]
