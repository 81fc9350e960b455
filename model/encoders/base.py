"""What encoders share. They read whole texts in both directions, and keep no cache.

A batch is flat, [tokens, hidden], with its texts end to end.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain, pairwise
from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from corelm.configs.errors import not_implemented
from corelm.configs.model import ModelConfig
from corelm.configs.ops import OpConfig
from corelm.model.layers import ALL_ROWS
from corelm.ops.encoding import ABSENT, FUNCTIONS, Activation
from corelm.ops.layer import Layer
from corelm.ops.layout import BatchLayout
from corelm.ops.linear import Linear

State = tuple[Tensor, ...]  # what one layer hands to the next
Layers = Callable[[State, BatchLayout], Iterator[State]]  # as Encoder.states
Family = TypeVar("Family", bound=type["Encoder"])
SYNONYMS = {"gelu_new": "gelu_pytorch_tanh", "gelu_fast": "gelu_pytorch_tanh", "swish": "silu"}


class Text(NamedTuple):
    token_ids: Sequence[int]
    token_types: Sequence[int] = ()  # by default all are 0


class Batch(NamedTuple):
    token_ids: Tensor
    token_types: Tensor
    layout: BatchLayout


def pack(texts: Sequence[Text]) -> Batch:
    lengths = [len(text.token_ids) for text in texts]
    ids = [*chain(*(text.token_ids for text in texts))]
    types = [*chain(*(text.token_types or [0] * len(text.token_ids) for text in texts))]
    starts = np.cumsum([0, *lengths])
    positions = _int32(np.arange(len(ids)) - starts[:-1].repeat(lengths))
    text_lengths = _int32(np.repeat(lengths, lengths))
    layout = BatchLayout(positions, _int32(starts), ABSENT, ABSENT, ABSENT, text_lengths)
    return Batch(_int32(ids), _int32(types), layout)


def _int32(values: Any) -> Tensor:
    return torch.from_numpy(np.array(values, np.int32))


class Encoder(Layer):
    """A family's constructor sets `layers`, and whatever its methods need."""

    layers: list[Layer]  # each is called as (*state, layout, rows) -> State
    head: Sequence[Layer] = ()  # applied in turn to the pooled vectors

    registry: ClassVar[dict[str, type["Encoder"]]] = {}  # by model_type
    # As in CausalLM, any other key that transformers knows for the family is refused if it is set.
    known_keys: ClassVar[set[str]]
    eps_key: ClassVar[str]
    layers_name: ClassVar[str] = "layers"  # in the checkpoint
    has_token_types: ClassVar[bool] = False

    def __init__(self, config: ModelConfig, ops: OpConfig) -> None:
        raise NotImplementedError

    @classmethod
    def claims(cls, raw: dict[str, Any]) -> bool:
        """Of a config.json with its model_type."""
        return True

    @classmethod
    def most_tokens(cls, source: Any) -> int:
        return int(source.max_position_embeddings)

    def embed(self, batch: Batch) -> State:
        raise NotImplementedError

    def finish(self, *state: Tensor) -> Tensor:
        """The final hidden states."""
        return state[0]

    def classifier(self, config: ModelConfig, ops: OpConfig) -> list[Layer]:
        """The `head` of a cross-encoder, which gives one logit."""
        raise not_implemented(f"a classifier on {config.source.model_type}")

    @classmethod
    def classifier_pooling(cls, config: ModelConfig) -> str:
        return "cls"

    def states(self, state: State, layout: BatchLayout) -> Iterator[State]:
        """After each layer."""
        for layer in self.layers:
            yield (state := layer(*state, layout, ALL_ROWS))

    def run(
        self, texts: Sequence[Text], pooling: str, replay: Layers | None = None
    ) -> Iterator[Tensor | None]:
        """Yields None between layers, so that others can have a turn, and then a row for each text.

        `pooling` is mean, cls or last. For one token, the last layer computes only that row.
        """
        batch = pack(texts)
        state, starts = self.embed(batch), batch.layout.starts
        states = (replay or self.states)(state, batch.layout)
        for _ in self.layers[:-1]:
            state = next(states)
            yield None
        rows = starts[:-1] if pooling == "cls" else starts[1:] - 1
        state = next(states) if pooling == "mean" else self.layers[-1](*state, batch.layout, rows)
        x = self.finish(*state)
        if pooling == "mean":  # numpy adds a text's rows in order
            hidden, spans = x.numpy(), pairwise(starts.tolist())
            x = torch.from_numpy(np.stack([hidden[a:b].mean(axis=0) for a, b in spans]))
        for part in self.head:
            x = part(x)
        yield x

    @staticmethod
    def register(*model_types: str) -> Callable[[Family], Family]:
        def add(family: Family) -> Family:
            Encoder.registry.update(dict.fromkeys(model_types, family))
            return family

        return add


class ExactLinear(Linear):
    """For a head. It meets one row of each text, so rounding it would gain nothing."""

    may_be_quantized = False


def activation(config: ModelConfig, ops: OpConfig, key: str, is_gated: bool = False) -> Activation:
    config.require(key, *FUNCTIONS, *SYNONYMS)
    name = getattr(config.source, key)
    return Activation(ops, SYNONYMS.get(name, name), is_gated)
