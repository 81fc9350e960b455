"""Gemma 4's assistant: a few narrow layers that attend to the served model's keys and values."""

from typing import Any

from torch import Tensor

from corelm.configs.errors import StartError
from corelm.configs.model import ModelConfig
from corelm.configs.ops import OpConfig
from corelm.model.drafters.base import DraftHead
from corelm.model.families.gemma4 import Gemma4, Gemma4Layer, with_own_heads
from corelm.model.layers import CausalLM
from corelm.ops.attention import PagedAttention
from corelm.ops.attention_variants import ReusingAttention
from corelm.ops.layer import KVSpec, Layer
from corelm.ops.linear import Linear
from corelm.ops.norms import RMSNorm
from corelm.ops.vocabulary import VocabHead


class Gemma4Assistant(DraftHead):
    """`config.source.assistant` has the keys that stand outside its text_config."""

    has_cache, has_vocabulary = False, True

    def __init__(self, config: ModelConfig, ops: OpConfig) -> None:
        hidden, outer = config.hidden_size, config.source.assistant
        self.vocab_size, self.ops, self.specs = config.vocab_size, ops, []
        self.projection = Linear(ops, 2 * outer.backbone_hidden_size, hidden)
        self.layers = []
        for own in map(with_own_heads, config.layer_configs()):
            self.specs.append(KVSpec(own.num_kv_heads, own.head_size, own.window))
            stand_in = PagedAttention(ops, own.num_kv_heads, own.head_size, 1.0, own.window)
            self.layers.append(Gemma4Layer(own, ops, ReusingAttention(ops, stand_in)))
        self.norm = RMSNorm(ops, hidden, config.norm_eps)
        self.post_projection = Linear(ops, hidden, outer.backbone_hidden_size)
        self.lm_head = VocabHead(ops, config.vocab_size, hidden)
        _rename(self.projection, "pre_projection")
        _rename(self.post_projection, "post_projection")
        _rename(self.lm_head, "model.embed_tokens" if outer.tie_word_embeddings else "lm_head")
        unused_table = "lm_head." if outer.tie_word_embeddings else "model.embed_tokens."
        self.skipped_tensors = (unused_table,)
        if outer.use_ordered_embeddings:
            self.clusters = outer.num_centroids, outer.centroid_intermediate_top_k
            idle = 1 - outer.centroid_intermediate_top_k / outer.num_centroids
            self.lm_head.idle_weights = int(idle * config.vocab_size * hidden)

    def require_fit(self, served: CausalLM) -> None:
        super().require_fit(served)
        if not isinstance(served, Gemma4) or not all(self._owners(served)):
            raise StartError(
                "the assistant reads keys and values of a shape that this model lacks: name the "
                "assistant that was trained for it"
            )

    def attach(self, served: CausalLM) -> None:
        super().attach(served)
        layers: Any = self.layers
        for layer, owner in zip(layers, self._owners(served), strict=True):
            assert owner
            layer.self_attn.attn = ReusingAttention(self.ops, owner)
            # Every guess attends from the last computed position, and is rotated as the next one.
            layer.self_attn.rotary_emb.cos_sin = layer.self_attn.rotary_emb.cos_sin[1:]

    def next_states(self, hidden: Tensor) -> Tensor:
        return self.post_projection(hidden)

    def _owners(self, served: CausalLM) -> list[PagedAttention | None]:
        """For each layer, the served model's last attention of its kind that has a cache."""
        last = {op.cache_spec: op for op in served.walk() if isinstance(op, PagedAttention)}
        return [last.get(spec) for spec in self.specs]


def _rename(op: Layer, name: str) -> None:
    op.parameters = (op.parameters[0]._replace(name=f"{name}.weight"),)
