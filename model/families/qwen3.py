"""Grouped-query attention with rotary positions: the mixer of Qwen3, Qwen2 and Llama."""

from copy import copy

import numpy as np
import torch
from torch import Tensor

from corelm.configs.model import ModelConfig
from corelm.model.load.builder import Builder
from corelm.ops import BatchLayout, PagedAttention, RotaryEmbedding
from corelm.ops.attention import block_bytes
from corelm.ops.formats.rounding import LEAST_SIZE, balance


class Attention:
    query_parts = 1  # what q_proj holds for each head: the query, then any others of its size

    def __init__(self, build: Builder, layer: str, sizes: Tensor, rotary: RotaryEmbedding) -> None:
        config, name = build.config, f"{layer}.self_attn"
        head_size, kv_heads = config.head_size, config.num_kv_heads
        self.heads = [self.query_parts * config.num_heads, kv_heads, kv_heads]
        self.qkv_shape = sum(self.heads), head_size
        q_size, kv_size = self.heads[0] * head_size, kv_heads * head_size
        self.qkv_proj, sizes = build.sized_linear(
            name, sizes, config.qkv_bias, q_proj=q_size, k_proj=kv_size, v_proj=kv_size
        )
        self.q_norm = build.norm(f"{name}.q_norm", head_size) if config.qk_norm else None
        self.k_norm = build.norm(f"{name}.k_norm", head_size) if config.qk_norm else None
        self.rotary_emb = copy(rotary)  # shares the table, but can be checked on its own
        q, k, v = sizes.view(self.qkv_shape).split_with_sizes(self.heads)
        keys = self._key_balance(q[:: self.query_parts], k, len(config.rope_frequencies))
        kv_balance = torch.stack([keys, v.clamp(min=LEAST_SIZE)], dim=1)
        self.attn = PagedAttention(
            build.ops, kv_heads, head_size, build.cache_blocks, build.cache_dtype, kv_balance
        )
        sizes = v.repeat_interleave(config.num_heads // kv_heads, dim=0).flatten()
        self.o_proj = build.linear(name, sizes, config.output_bias, o_proj=config.hidden_size)

    def __call__(self, x: Tensor, layout: BatchLayout, rows: Tensor | None) -> Tensor:
        qkv = self.qkv_proj(x).view(-1, *self.qkv_shape)
        q, k, v = qkv.split_with_sizes(self.heads, 1)  # strided views
        x = self.attend(q, k, v, layout)
        return self.o_proj(x if rows is None else x[rows])

    def attend(self, q: Tensor, k: Tensor, v: Tensor, layout: BatchLayout) -> Tensor:
        if self.q_norm and self.k_norm:
            q, k = self.q_norm(q), self.k_norm(k)
        q, k = self.rotary_emb(layout.positions, q, k)
        return self.attn(q, k, v, layout)

    @staticmethod
    def memory(config: ModelConfig, cache_dtype: torch.dtype) -> tuple[int, int]:
        return block_bytes(config.num_kv_heads, config.head_size, cache_dtype), 0

    def _key_balance(self, q: Tensor, k: Tensor, pairs: int) -> Tensor:
        """From the sizes of queries and keys. Rotation mixes each feature with its pair."""
        rotated = []
        for sizes, norm in ((q, self.q_norm), (k, self.k_norm)):
            powers = np.square(np.asarray(norm.forward_native(sizes) if norm else sizes))
            powers = powers.reshape(len(k), -1, k.shape[1]).mean(axis=1)
            powers[:, : 2 * pairs] = (
                np.tile(powers[:, :pairs] + powers[:, pairs : 2 * pairs], 2) / 2
            )
            rotated.append(torch.from_numpy(powers).sqrt())
        return balance(*rotated)
