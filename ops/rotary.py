"""Rotary position embedding."""

from weakref import WeakValueDictionary

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from corelm.configs.model import Rope
from corelm.configs.ops import OpConfig
from corelm.ops.custom_op import CustomOp

_tables: WeakValueDictionary[Rope, Tensor] = WeakValueDictionary()  # layers share theirs


@CustomOp.register("rotary_embedding")
class RotaryEmbedding(CustomOp):
    """Rotates the first 2 * len(rope.frequencies) features of each head, in pairs.

    Neox style pairs feature i with i + len(frequencies); the other pairs 2i with 2i + 1.
    Query and key are [tokens, heads, head_size] or [tokens, heads * head_size].
    """

    def __init__(
        self, ops: OpConfig, head_size: int, rope: Rope, is_neox_style: bool = True
    ) -> None:
        super().__init__(ops)
        self.head_size, self.rope, self.is_neox_style = head_size, rope, is_neox_style

    def load(self) -> None:
        rope, table = self.rope, _tables.get(self.rope)
        if table is None:
            angles = _angles(rope.max_positions, rope.frequencies)
            if rope.short_length:  # the rows for short texts come first
                angles = np.vstack([_angles(rope.short_length, rope.short_frequencies), angles])
            # On Arm, the bits of torch's own cosines depend on the number of threads.
            table = torch.from_numpy(np.hstack([np.cos(angles), np.sin(angles)])) * rope.gain
        self.cos_sin, self.short_rows = _tables.setdefault(rope, table), rope.short_length

    def forward_native(
        self, query: Tensor, key: Tensor, positions: Tensor, text_lengths: Tensor
    ) -> tuple[Tensor, Tensor]:
        rows = positions + (text_lengths > self.short_rows) * self.short_rows
        cos, sin = self.cos_sin[rows, None].chunk(2, dim=-1)  # [tokens, 1, pairs]
        return self._rotate(query, cos, sin), self._rotate(key, cos, sin)

    def forward_cpu(
        self, query: Tensor, key: Tensor, positions: Tensor, text_lengths: Tensor
    ) -> tuple[Tensor, Tensor]:
        new_query, new_key = self.kernels.empty(query.shape), self.kernels.empty(key.shape)
        table = self.cos_sin, self.short_rows, self.head_size, self.is_neox_style
        self.kernels.rotary_embedding(new_query, query, positions, text_lengths, *table)
        self.kernels.rotary_embedding(new_key, key, positions, text_lengths, *table)
        return new_query, new_key

    def _rotate(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        heads = x if x.ndim == 3 else x.unflatten(1, (x.shape[1] // self.head_size, self.head_size))
        width = self.cos_sin.shape[1]
        turned, kept = heads[..., :width], heads[..., width:]
        if self.is_neox_style:
            a, b = turned.chunk(2, dim=-1)
            parts = [a * cos - b * sin, b * cos + a * sin]
        else:
            a, b = turned[..., 0::2], turned[..., 1::2]
            parts = [torch.stack([a * cos - b * sin, b * cos + a * sin], dim=-1).flatten(-2)]
        return torch.cat([*parts, kept], dim=-1).reshape(x.shape)


def _angles(length: int, frequencies: tuple[float, ...]) -> NDArray[np.float32]:
    return np.outer(np.arange(length, dtype=np.float32), np.array(frequencies, np.float32))
