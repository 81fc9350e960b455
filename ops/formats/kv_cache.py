"""One layer's paged KV cache, in bfloat16 or float32."""

import math

import torch
from torch import Tensor

from corelm.configs.engine import BLOCK_SIZE
from corelm.ops.layer import KVSpec
from corelm.ops.runtime.memory import untouched


class KVCache:
    """`store` and `fetch` serve the native form. The kernel arranges the same bytes differently
    (csrc/attention/kv_cache.h)."""

    feature_step = 32  # the kernel reads this many features at a time
    scales = balance = torch.empty(0)  # only an int8 cache has these
    byte_levels: tuple[str, ...] = ()  # on which what meets it is rounded to 8 bits
    window_table = torch.empty(0)  # behind a window: its own block for each number in a block table

    def __init__(self, spec: KVSpec, blocks: int, dtype: torch.dtype) -> None:
        self.head_size = spec.head_size
        padded = math.ceil(spec.head_size / self.feature_step) * self.feature_step
        self.data = untouched(dtype, blocks, spec.kv_heads, 2, BLOCK_SIZE, padded)

    @property
    def nbytes(self) -> int:
        return self.data.nbytes + self.scales.nbytes

    def store(self, blocks: Tensor, offsets: Tensor, new: Tensor) -> None:
        """`new` is [tokens, kv_heads, 2, head_size]: a key, then a value."""
        self.data[blocks, :, :, offsets, : new.shape[3]] = new.to(self.data.dtype)

    def fetch(self, blocks: Tensor, offsets: Tensor) -> Tensor:
        return self.data[blocks, :, :, offsets, : self.head_size].float()
