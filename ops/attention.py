"""Causal attention over a paged KV cache."""

import math

import torch
from torch import Tensor

from corelm.configs.engine import BLOCK_SIZE
from corelm.configs.ops import OpConfig
from corelm.ops.custom_op import CustomOp
from corelm.ops.formats.rounding import ROTATION, rotate, to_steps
from corelm.ops.layout import BatchLayout
from corelm.ops.runtime.memory import untouched


def _padded(head_size: int, dtype: torch.dtype) -> int:
    step = ROTATION if dtype == torch.int8 else 32  # the kernel reads features 32 at a time
    return math.ceil(head_size / step) * step


def block_bytes(kv_heads: int, head_size: int, dtype: torch.dtype) -> int:
    """Of one block of one layer's cache."""
    scale_bytes = 4 * (dtype == torch.int8)
    return kv_heads * 2 * BLOCK_SIZE * (_padded(head_size, dtype) * dtype.itemsize + scale_bytes)


@CustomOp.register("paged_attention")
class PagedAttention(CustomOp):
    """Stores a batch's keys and values in this layer's cache, then attends to what is stored.

    Query, key and value are [tokens, heads, head_size]; the result is [tokens, heads * head_size].
    Each form arranges the cache's bytes in its own way. An int8 cache first divides keys and values
    by `balance` [kv_heads, 2, head_size], and rotates them (csrc/attention/kv_int8.h).
    """

    kernel_in_both_modes = True
    has_memory = True

    def __init__(
        self,
        config: OpConfig,
        kv_heads: int,
        head_size: int,
        blocks: int,
        dtype: torch.dtype,
        balance: Tensor | None = None,
    ) -> None:
        super().__init__(config)
        self.scale = head_size**-0.5
        self.is_int8 = dtype == torch.int8
        self.rounds_to_bfloat16 = dtype == torch.bfloat16 and config.multiplies_in_bfloat16
        self.cache = untouched(dtype, blocks, kv_heads, 2, BLOCK_SIZE, _padded(head_size, dtype))
        self.scales = torch.empty(0)
        if self.is_int8:
            self.scales = untouched(torch.float32, kv_heads, 2, blocks, BLOCK_SIZE)
        self.balance = torch.ones(kv_heads, 2, head_size) if balance is None else balance

    def forward_cpu(self, query: Tensor, key: Tensor, value: Tensor, layout: BatchLayout) -> Tensor:
        out = self.kernels.empty(query.shape[0], query.shape[1] * query.shape[2])
        self.kernels.paged_attention(
            out, self.cache, self.scales, self.balance, query, key, value, *layout[:3], self.scale
        )
        return out

    def forward_native(
        self, query: Tensor, key: Tensor, value: Tensor, layout: BatchLayout
    ) -> Tensor:
        sequences = [(rows, layout.block_tables[index]) for index, rows in layout.sequences()]
        for rows, table in sequences:
            positions = layout.positions[rows]
            new = torch.stack([key[rows], value[rows]], dim=2)
            self._store(table[positions // BLOCK_SIZE], positions % BLOCK_SIZE, new)
        out = query.new_empty(query.shape)
        for rows, table in sequences:
            past = torch.arange(int(layout.positions[rows][-1]) + 1)
            stored = self._load(table[past // BLOCK_SIZE], past % BLOCK_SIZE)
            out[rows] = self._attend(query[rows], stored, past > layout.positions[rows, None])
        return out.flatten(1)

    def _store(self, blocks: Tensor, tokens: Tensor, new: Tensor) -> None:
        if self.is_int8:
            new, steps = to_steps(rotate(new / self.balance), 127)
            self.scales[:, :, blocks, tokens] = steps[..., 0].permute(1, 2, 0)
        self.cache[blocks, :, :, tokens, : new.shape[3]] = new.to(self.cache.dtype)

    def _load(self, blocks: Tensor, tokens: Tensor) -> Tensor:
        stored, head_size = self.cache[blocks, :, :, tokens].float(), self.balance.shape[2]
        if not self.is_int8:
            return stored[..., :head_size]
        steps = self.scales[:, :, blocks, tokens].permute(2, 0, 1)[..., None]
        return rotate(stored * steps / ROTATION)[..., :head_size] * self.balance

    def _attend(self, query: Tensor, stored: Tensor, is_future: Tensor) -> Tensor:
        keys, values = stored.unbind(2)  # [past, kv_heads, head_size]
        query = query.bfloat16().float() if self.rounds_to_bfloat16 else query
        groups = query.unflatten(1, (keys.shape[1], -1))
        scores = torch.einsum("thgd,phd->hgtp", groups, keys) * self.scale
        weights = scores.masked_fill(is_future, -math.inf).softmax(dim=-1)
        return torch.einsum("hgtp,phd->thgd", weights, values).flatten(1, 2)
