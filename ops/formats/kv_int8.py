"""One layer's paged KV cache in int8 (csrc/attention/kv_int8.h)."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from corelm.configs.engine import BLOCK_SIZE
from corelm.ops.formats.kv_cache import KVCache
from corelm.ops.formats.rounding import ROTATION, rotate, to_steps
from corelm.ops.layer import KVSpec
from corelm.ops.runtime.memory import untouched

SEGMENT = 256  # positions whose softmax weights share a scale


class Int8KVCache(KVCache):
    """Each key and value is divided by `balance`, rotated, and rounded with a scale of its own."""

    feature_step = ROTATION
    byte_levels = "avx_vnni", "avx512_vnni", "avx512_bf16"  # elsewhere it has 16

    def __init__(self, spec: KVSpec, blocks: int, dtype: torch.dtype) -> None:
        super().__init__(spec, blocks, dtype)
        self.scales = untouched(torch.float32, spec.kv_heads, 2, blocks, BLOCK_SIZE)
        self.balance = torch.ones(spec.kv_heads, 2, spec.head_size)

    def store(self, blocks: Tensor, offsets: Tensor, new: Tensor) -> None:
        whole, steps = to_steps(rotate(new / self.balance), 127)
        self.scales[:, :, blocks, offsets] = steps[..., 0].permute(1, 2, 0)
        super().store(blocks, offsets, whole)

    def fetch(self, blocks: Tensor, offsets: Tensor) -> Tensor:
        stored = self.data[blocks, :, :, offsets].float()
        steps = self.scales[:, :, blocks, offsets].permute(2, 0, 1)[..., None]
        return rotate(stored * steps / ROTATION)[..., : self.head_size] * self.balance

    def round_queries(self, queries: Tensor) -> Tensor:
        """[tokens, kv_heads, group, head_size], as csrc/attention/bytes.h rounds them."""
        factors = self.balance[:, :1]
        whole, steps = to_steps(rotate(queries * factors), 127)
        return rotate(whole * steps / ROTATION)[..., : self.head_size] / factors

    def round_weights(self, weights: Tensor, blocks: Tensor, positions: Tensor) -> Tensor:
        """The same for softmax weights, [kv_heads, group, tokens, positions]."""
        scales = self.scales[:, 1, blocks, positions % BLOCK_SIZE].nan_to_num(1)[:, None, None]
        first, end = int(positions[0]) % SEGMENT, int(positions[-1]) + 1
        scaled = pad(weights * scales, (first, -end % SEGMENT)).unflatten(3, (-1, SEGMENT))
        whole, steps = to_steps(scaled, 255)
        return (whole * steps).flatten(3)[..., first : first + len(positions)] / scales
