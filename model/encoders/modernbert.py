"""ModernBERT: a pre-norm encoder with RoPE, a gated MLP, and a window in most layers."""

from torch import Tensor

from corelm.configs.model import ModelConfig
from corelm.configs.ops import OpConfig
from corelm.model.encoders.base import Batch, Encoder, ExactLinear, State, activation
from corelm.model.layers import Rows
from corelm.model.naming import named, rooted
from corelm.ops.encoding import BidirectionalAttention, LayerNorm
from corelm.ops.layer import Layer
from corelm.ops.layout import BatchLayout
from corelm.ops.linear import FusedLinear, Linear
from corelm.ops.rotary import RotaryEmbedding
from corelm.ops.vocabulary import Embedding


def norm(config: ModelConfig, ops: OpConfig, returns_sum: bool = False) -> LayerNorm:
    return LayerNorm(ops, config.hidden_size, config.norm_eps, config.source.norm_bias, returns_sum)


class ModernBertLayer(Layer):
    def __init__(self, config: ModelConfig, ops: OpConfig) -> None:
        hidden, width, source = config.hidden_size, config.intermediate_size, config.source
        self.attn_norm = norm(config, ops, True) if config.layer else None
        self.qkv_proj = FusedLinear(ops, hidden, source.attention_bias, **{"attn.Wqkv": 3 * hidden})
        self.rotary_emb = RotaryEmbedding(ops, config.head_size, config.rope)
        self.attn = BidirectionalAttention(ops, config.head_size**-0.5, config.window)
        self.o_proj = named("attn.Wo", Linear(ops, hidden, hidden, source.attention_bias))
        self.mlp_norm = norm(config, ops, True)
        self.gate_up_proj = FusedLinear(ops, hidden, source.mlp_bias, **{"mlp.Wi": 2 * width})
        self.act_fn = activation(config, ops, "hidden_activation", is_gated=True)
        self.down_proj = named("mlp.Wo", Linear(ops, width, hidden, source.mlp_bias))
        self.head_size = config.head_size

    def forward(self, x: Tensor, residual: Tensor, layout: BatchLayout, rows: Rows) -> State:
        if self.attn_norm:
            x, residual = self.attn_norm(x, residual)
        q, k, v = self.qkv_proj.heads(x, self.head_size)[0].chunk(3, dim=1)
        q, k = self.rotary_emb(q, k, layout.positions, layout.text_lengths)
        x, residual = self.mlp_norm(self.o_proj(self.attn(q, k, v, layout)[rows]), residual[rows])
        return self.down_proj(self.act_fn(self.gate_up_proj(x))), residual


@Encoder.register("modernbert")
class ModernBert(Encoder):
    known_keys = {"hidden_activation", "norm_bias", "attention_bias", "mlp_bias", "local_attention"}
    known_keys |= {"classifier_pooling", "classifier_bias", "classifier_activation"}
    # These bear only on training, or on the head that fills masks.
    known_keys |= {"embedding_dropout", "mlp_dropout", "classifier_dropout", "decoder_bias"}
    known_keys |= {"initializer_cutoff_factor", "deterministic_flash_attn", "sparse_prediction"}
    known_keys |= {"sparse_pred_ignore_index", "cls_token_id", "sep_token_id"}
    eps_key = "norm_eps"

    def __init__(self, config: ModelConfig, ops: OpConfig) -> None:
        words = Embedding(config.vocab_size, config.hidden_size)
        self.embed_tokens = rooted("embeddings.tok_embeddings", words)
        self.embed_norm = rooted("embeddings.norm", norm(config, ops))
        self.layers = [ModernBertLayer(own, ops) for own in config.layer_configs()]
        self.final_norm = norm(config, ops)

    def embed(self, batch: Batch) -> State:
        x = self.embed_norm(self.embed_tokens(batch.token_ids))
        return x, x  # the first layer has no norm of its own

    def finish(self, *state: Tensor) -> Tensor:
        return self.final_norm(*state)

    def classifier(self, config: ModelConfig, ops: OpConfig) -> list[Layer]:
        hidden = config.hidden_size
        return [
            rooted("head.dense", ExactLinear(ops, hidden, hidden, config.source.classifier_bias)),
            activation(config, ops, "classifier_activation"),
            rooted("head.norm", norm(config, ops)),
            rooted("classifier", ExactLinear(ops, hidden, 1, True)),
        ]

    @classmethod
    def classifier_pooling(cls, config: ModelConfig) -> str:
        config.require("classifier_pooling", "cls", "mean")
        return str(config.source.classifier_pooling)
