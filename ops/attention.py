"""Causal grouped-query attention over a paged KV cache."""

import math
from typing import Any

import torch
from torch import Tensor

from corelm.configs.engine import BLOCK_SIZE
from corelm.configs.ops import OpConfig
from corelm.ops.custom_op import CustomOp
from corelm.ops.formats.kv_cache import KVCache
from corelm.ops.layer import KVSpec
from corelm.ops.layout import BatchLayout


@CustomOp.register("paged_attention")
class PagedAttention(CustomOp):
    """Stores a batch's keys and values in this layer's cache, then attends to what is stored.

    Query, key and value are [tokens, heads, head_size]; the result is [tokens, heads * head_size].
    With a `window`, a query sees only so many tokens, its own included.
    """

    kernel_in_both_modes = True
    cache: KVCache
    sinks = torch.empty(0)  # ops/attention_variants.py has a layer with some, and one without keys

    def __init__(
        self,
        ops: OpConfig,
        kv_heads: int,
        head_size: int,
        scale: float | None = None,
        window: int = 0,
    ) -> None:
        super().__init__(ops)
        self.cache_spec = KVSpec(kv_heads, head_size, window)
        self.scale, self.window = scale or head_size**-0.5, window
        self._ops = ops

    @property
    def rounds_to_bfloat16(self) -> bool:
        return self._ops.multiplies_in_bfloat16 and self.cache.data.dtype == torch.bfloat16

    @property
    def rounds_to_bytes(self) -> bool:
        return self._ops.isa in self.cache.byte_levels

    @property
    def tolerance(self) -> float:
        """Softmax weights in bfloat16 meet values that may cancel. A byte can be off by a step."""
        rounded = 3e-2 if self.rounds_to_bfloat16 else 1e-2 * self.rounds_to_bytes
        return rounded or super().tolerance

    def forward_native(
        self, query: Tensor, key: Tensor, value: Tensor, layout: BatchLayout
    ) -> Tensor:
        own, tables = self.cache.window_table, layout.block_tables
        tables = own[tables] if len(own) else tables
        sequences = [(rows, tables[index]) for index, rows in layout.sequences()]
        for rows, table in sequences if len(key) else ():
            positions = layout.positions[rows]
            new = torch.stack([key[rows], value[rows]], dim=2)
            self.cache.store(table[positions // BLOCK_SIZE], positions % BLOCK_SIZE, new)
        out = query.new_empty(query.shape)
        for rows, table in sequences:
            positions, window = layout.positions[rows, None], self.window or 2**30
            past = torch.arange(max(0, int(positions[0]) + 1 - window), int(positions[-1]) + 1)
            is_hidden = (past > positions) | (past <= positions - window)
            out[rows] = self._attend(query[rows], table[past // BLOCK_SIZE], past, is_hidden)
        return out.flatten(1)

    def forward_cpu(self, query: Tensor, key: Tensor, value: Tensor, layout: BatchLayout) -> Tensor:
        out = self.kernels.empty(query.shape[0], query.shape[1] * query.shape[2])
        cache = self.cache.data, self.cache.scales, self.cache.balance
        places = layout.positions, layout.starts, layout.block_tables
        options = self.cache.window_table, self.sinks, self.scale, self.window
        self.kernels.paged_attention(out, *cache, query, key, value, *places, *options)
        return out

    def softmax(self, scores: Tensor) -> Tensor:  # [kv_heads, group, tokens, past]
        return scores.softmax(dim=-1)

    def _attend(self, query: Tensor, blocks: Tensor, past: Tensor, is_hidden: Tensor) -> Tensor:
        cache: Any = self.cache
        keys, values = cache.fetch(blocks, past % BLOCK_SIZE).unbind(2)  # [past, kv_heads, size]
        query = query.bfloat16().float() if self.rounds_to_bfloat16 else query
        groups = query.unflatten(1, (keys.shape[1], -1))
        groups = cache.round_queries(groups) if self.rounds_to_bytes else groups
        scores = torch.einsum("thgd,phd->hgtp", groups, keys) * self.scale
        weights = self.softmax(scores.masked_fill(is_hidden, -math.inf))
        weights = cache.round_weights(weights, blocks, past) if self.rounds_to_bytes else weights
        # Zero times NaN is NaN, which a hidden token must not pass to those that do not see it.
        out = torch.einsum("hgtp,phd->thgd", weights, values.nan_to_num(0, 0, 0))
        sees_nan = (~is_hidden).float() @ (~values.isfinite()).flatten(1).float() > 0
        return out.masked_fill(sees_nan.view(len(out), -1, 1, out.shape[3]), math.nan).flatten(1, 2)
