"""What families share: the outline of a decoder-only model, and the loop over its layers.

A batch is flat, [tokens, hidden] in float32. The residual stream travels as two terms, x and
residual, so that each addition happens inside the norm that follows it.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor

from corelm.configs.model import ModelConfig
from corelm.configs.ops import OpConfig
from corelm.ops.layer import Layer
from corelm.ops.layout import BatchLayout
from corelm.ops.norms import RMSNorm
from corelm.ops.vocabulary import Embedding, VocabHead

Stream = tuple[Tensor, Tensor]  # x and residual
Rows = Tensor | slice
ALL_ROWS = slice(None)
Family = TypeVar("Family", bound=type["CausalLM"])


class LayerStack:
    """Runs decoder layers in turn. `run_layer` is Layer.__call__, or its compiled form."""

    def __init__(self, layers: Sequence[Layer], run_layer: Callable[..., Stream] = Layer.__call__):
        self.layers, self.run_layer = layers, run_layer

    def __call__(self, x: Tensor, layout: BatchLayout, rows: Tensor) -> Stream:
        """The last layer needs the other rows only as far as its cache."""
        residual = torch.zeros_like(x)
        for layer in self.layers[:-1]:
            x, residual = self.run_layer(layer, x, residual, layout)
        return self.run_layer(self.layers[-1], x, residual, layout, rows)


class CausalLM(Layer):
    """A family's constructor sets the four parts below, named as in its checkpoints."""

    embed_tokens: Embedding
    layers: list[Layer]  # each is called as (x, residual, layout, rows=ALL_ROWS) -> Stream
    norm: RMSNorm
    lm_head: VocabHead
    replays = False  # set at the start, if its steps can be recorded

    registry: ClassVar[dict[str, type["CausalLM"]]] = {}  # by model_type
    architectures: ClassVar[set[str]]
    # Any key that transformers knows for the family is refused if it is set, unless it is one that
    # ModelConfig takes care of, one that the family implements, or one that changes nothing.
    implemented_keys: ClassVar[set[str]] = set()
    harmless_keys: ClassVar[set[str]] = set()
    layer_types: ClassVar[set[str]] = {"full_attention", "sliding_attention"}
    tensor_prefixes: ClassVar[tuple[str, ...]] = ("model",)  # the first that a checkpoint has
    skipped_tensors: tuple[str, ...] = ()  # by the start of their names

    def __init__(self, config: ModelConfig, ops: OpConfig) -> None:
        raise NotImplementedError

    @classmethod
    def adapt_config(cls, source: Any) -> None:
        """Gives transformers' config the usual keys, if this family has others."""

    def forward(self, token_ids: Tensor, layout: BatchLayout, rows: Tensor) -> Tensor:
        """The final hidden states of `rows`, ready for the head."""
        x, residual = self.stack(self.embed_tokens(token_ids), layout, rows)
        return self.norm(x, residual)[0]

    @cached_property
    def stack(self) -> LayerStack:
        return LayerStack(self.layers)

    def other_outer_layers(self) -> list[Layer]:
        """Its children but for the embedding, the head and the decoder layers."""
        known = self.embed_tokens, self.lm_head, *self.layers
        return [child for child in self.children() if child not in known]

    def distinct_layers(self, trait: Callable[[Layer], Any] = type) -> list[Layer]:
        """The first layer of each structure, which stands for the others in checks and graphs.

        Layers also differ if any of their parts do in `trait`.
        """
        firsts: dict[Any, Layer] = {}
        for layer in self.layers:
            firsts.setdefault(tuple((trait(part), _settings(part)) for part in layer.walk()), layer)
        return list(firsts.values())

    @staticmethod
    def register(*model_types: str) -> Callable[[Family], Family]:
        def add(family: Family) -> Family:
            CausalLM.registry.update(dict.fromkeys(model_types, family))
            return family

        return add


def _settings(layer: Layer) -> tuple[Any, ...]:
    """Its class, its weight's format once loaded, its declarations, and its plain attributes."""
    kinds = type(layer), type(getattr(layer, "weight", None))
    values = [v for v in vars(layer).values() if isinstance(v, int | float | str)]
    return *kinds, layer.parameters, layer.cache_spec, *(v for v in values if v != layer.path)
