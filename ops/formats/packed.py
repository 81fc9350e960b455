"""A bfloat16 or float32 weight, unchanged, in the kernels' layout (csrc/matmul/packed.h)."""

from typing import Any

import torch
from torch import Tensor

from corelm.ops.formats.plain import Weight
from corelm.ops.runtime.memory import reserve_weight


class PackedWeight(Weight):
    def __init__(self, kernels: Any, weight: Tensor) -> None:
        self.kernels = kernels
        self.outputs, self.inputs = weight.shape
        # The capacity depends on the shape alone. Its unused end takes no memory.
        self.data = reserve_weight(kernels.packed_capacity(weight), weight.nbytes * 3 // 4)
        kernels.pack_weight(self.data, weight.contiguous())

    def multiply(self, out: Tensor, x: Tensor, bias: Tensor) -> None:
        self.kernels.linear(out, x, self.data, bias)

    def rows(self, ids: Tensor) -> Tensor:
        rows = self.kernels.empty(len(ids), self.inputs)
        self.kernels.unpack_rows(rows, self.data, ids)
        return rows


class SketchedWeight(PackedWeight):
    """For the head. A scan of an int8 copy finds the few rows worth computing exactly, so the best
    logits have the bits of the full product (csrc/head/head.cpp)."""

    searches = True

    def __init__(self, kernels: Any, weight: Tensor) -> None:
        super().__init__(kernels, weight)
        size = kernels.sketch_capacity(self.data)
        self.sketch = reserve_weight(size, size)
        kernels.sketch_weight(self.sketch, self.data)

    def top_logits(self, x: Tensor, top_k: int, allowed: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.kernels.empty(len(x), top_k)
        ids = self.kernels.empty(logits.shape, dtype=torch.int32)
        self.kernels.top_logits(logits, ids, x, self.data, self.sketch, allowed)
        return logits, ids
