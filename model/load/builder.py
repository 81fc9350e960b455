"""Makes ops from a checkpoint's tensors.

Quantization is guided by `sizes`: how large each feature of an activation will be, estimated from
the weights alone. Any estimate gives a right model; a poor one only loses more to rounding.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from corelm.configs.model import ModelConfig
from corelm.configs.ops import OpConfig
from corelm.model.load.checkpoint import Checkpoint
from corelm.ops import BatchLayout, Linear, RMSNorm, RotaryEmbedding, VocabHead
from corelm.ops.formats.rounding import output_sizes


class Mixer(Protocol):
    """The part of a layer that lets a token see earlier ones."""

    def __init__(self, build: "Builder", layer: str, sizes: Tensor, rotary: RotaryEmbedding): ...

    def __call__(self, x: Tensor, layout: BatchLayout, rows: Tensor | None) -> Tensor:
        """Remembers every token, and gives the results of `rows`, or of all."""

    @staticmethod
    def memory(config: ModelConfig, cache_dtype: torch.dtype) -> tuple[int, int]:
        """Its bytes for a block of the KV cache, and for a sequence's state."""


@dataclass(frozen=True, kw_only=True)
class Builder:
    """All that a decoder is built from."""

    config: ModelConfig
    checkpoint: Checkpoint
    mixers: Mapping[int, type[Mixer]]  # by layer; a probe keeps only a few
    norm_type: type[RMSNorm]
    ops: OpConfig
    dtype: torch.dtype  # of weights, before any quantization
    weight_bits: int | None
    cache_dtype: torch.dtype
    max_len: int
    cache_blocks: int
    state_slots: int  # none unless the model has recurrent layers
    spare_bytes: int = 0  # what weights, a full cache and scratch leave free
    vocab_rows: int | None = None  # a probe keeps only the first few

    @property
    def root(self) -> str:
        """The start of the text model's tensor names."""
        nested = "model.language_model"
        return nested if f"{nested}.norm.weight" in self.checkpoint else "model"

    @property
    def first_of_each_kind(self) -> dict[int, type[Mixer]]:
        firsts = {mixer: layer for layer, mixer in reversed([*self.mixers.items()])}
        return {layer: self.mixers[layer] for layer in sorted(firsts.values())}

    def norm(self, name: str, width: int) -> RMSNorm:
        weight = self.checkpoint.read(f"{name}.weight", width)
        return self.norm_type(self.ops, weight, self.config.norm_eps)

    def linear(self, prefix: str, sizes: Tensor, has_bias: bool, **outputs: int) -> Linear:
        """One layer for all the named projections, with their outputs side by side."""
        weight, bias = self._stacked(prefix, len(sizes), has_bias, outputs)
        return Linear(self.ops, weight, bias, self.weight_bits, sizes)

    def sized_linear(
        self, prefix: str, sizes: Tensor, has_bias: bool, **outputs: int
    ) -> tuple[Linear, Tensor]:
        """`linear`, and the sizes of its outputs: ones, if nothing is quantized."""
        weight, bias = self._stacked(prefix, len(sizes), has_bias, outputs)
        linear = Linear(self.ops, weight, bias, self.weight_bits, sizes)
        if not self.weight_bits and self.cache_dtype != torch.int8:
            return linear, torch.ones(len(weight))
        powers = output_sizes(weight, sizes).square()
        return linear, (powers + linear.bias.square() if has_bias else powers).sqrt()

    def vocabulary(self, sizes: Tensor) -> tuple[Tensor | None, VocabHead]:
        """The embedding table, or None if it is the head's; and the head."""
        names = [f"{self.root}.embed_tokens.weight", "lm_head.weight"]
        if self.config.tied_head:
            names = [name for name in names if name in self.checkpoint] or names
        shape = self.config.vocab_size, self.config.hidden_size
        tables = [self.checkpoint.read(name, *shape)[: self.vocab_rows] for name in names]
        # As in transformers, a stored head that differs from the table overrules the config.
        is_tied = len(tables) == 1 or torch.equal(*tables)
        embedding = None if is_tied else tables[0].to(self.dtype, copy=True)
        weight = tables.pop().to(self.dtype)
        tables.clear()
        return embedding, VocabHead(self.ops, weight, 8 if self.weight_bits else None, sizes)

    def _stacked(
        self, prefix: str, inputs: int, has_bias: bool, outputs: dict[str, int]
    ) -> tuple[Tensor, Tensor | None]:
        read, parts = self.checkpoint.read, outputs.items()
        weights = [read(f"{prefix}.{name}.weight", size, inputs) for name, size in parts]
        biases = [read(f"{prefix}.{name}.bias", size) for name, size in parts if has_bias]
        weight = torch.cat(weights) if len(weights) > 1 else weights[0]
        return weight.to(self.dtype), torch.cat(biases) if has_bias else None
