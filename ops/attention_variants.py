"""Paged attention with sinks, and over the cache of an earlier layer."""

from types import SimpleNamespace

import torch
from torch import Tensor

from corelm.configs.ops import OpConfig
from corelm.ops.attention import PagedAttention
from corelm.ops.formats.kv_cache import KVCache

NO_KEYS = torch.empty(0)


class SinkAttention(PagedAttention):
    """Each head has a learned score that joins its softmax, and has no value."""

    def __init__(self, ops: OpConfig, heads: int, kv_heads: int, size: int, window: int) -> None:
        super().__init__(ops, kv_heads, size, window=window)
        self.declare("sinks", heads, name="{parent}.sinks")

    def softmax(self, scores: Tensor) -> Tensor:
        sinks = self.sinks.view(*scores.shape[:2], 1, 1).expand(*scores.shape[:3], 1)
        return torch.cat([scores, sinks], dim=-1).softmax(dim=-1)[..., :-1]


class SharingAttention(PagedAttention):
    """Later layers read its cache. As a class of its own, it is in every sample for the checks."""


class ReusingAttention(PagedAttention):
    """It has no cache of its own, and takes NO_KEYS for its key and its value."""

    def __init__(self, ops: OpConfig, owner: PagedAttention) -> None:
        super().__init__(ops, 0, 1, owner.scale, owner.window)
        self.cache_spec, self._shared = None, SimpleNamespace(owner=owner)  # so it is no child

    @property
    def cache(self) -> KVCache:  # type: ignore[override]
        owner: PagedAttention = self._shared.owner
        return owner.cache
