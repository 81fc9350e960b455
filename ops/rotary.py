"""Rotary position embedding."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from corelm.configs.ops import OpConfig
from corelm.ops.custom_op import CustomOp


@CustomOp.register("rotary_embedding")
class RotaryEmbedding(CustomOp):
    """Rotates the first 2 * len(frequencies) features of each head, in pairs.

    Neox style pairs feature i with i + len(frequencies); the other pairs 2i with 2i + 1.
    Query and key are [tokens, heads, head_size] or [tokens, heads * head_size].
    """

    def __init__(
        self,
        config: OpConfig,
        head_size: int,
        frequencies: Sequence[float],
        max_positions: int,
        gain: float = 1.0,
        is_neox_style: bool = True,
    ) -> None:
        super().__init__(config)
        self.head_size = head_size
        self.is_neox_style = is_neox_style
        angles = np.outer(
            np.arange(max_positions, dtype=np.float32), np.array(frequencies, np.float32)
        )
        # On Arm, the bits of torch's own cosines depend on the number of threads.
        self.cos_sin = torch.from_numpy(np.hstack([np.cos(angles), np.sin(angles)])) * gain

    def forward_native(
        self, positions: Tensor, query: Tensor, key: Tensor
    ) -> tuple[Tensor, Tensor]:
        cos, sin = self.cos_sin[positions, None].chunk(2, dim=-1)  # [tokens, 1, pairs]
        return self._rotate(query, cos, sin), self._rotate(key, cos, sin)

    def forward_cpu(self, positions: Tensor, query: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
        new_query, new_key = self.kernels.empty(query.shape), self.kernels.empty(key.shape)
        rotate = self.kernels.rotary_embedding
        rotate(new_query, query, positions, self.cos_sin, self.head_size, self.is_neox_style)
        rotate(new_key, key, positions, self.cos_sin, self.head_size, self.is_neox_style)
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
