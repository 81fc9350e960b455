"""A weight in bfloat16 or float32, unchanged. csrc/matmul/packed.h has its kernels' layout."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from corelm.ops.formats.weight import KernelWeight, Layout, Weight, slices
from corelm.ops.runtime.memory import reserve_weight

PACKED = Layout("linear", "packed_experts", "unpack_rows")


class PlainWeight(Weight):
    """x is rounded to `input_dtype`, as in the kernel."""

    def __init__(self, tensor: Tensor, input_dtype: torch.dtype = torch.float32) -> None:
        self.tensor, self.input_dtype = tensor, input_dtype
        self.outputs, self.inputs = tensor.shape
        self.rounds_inputs = input_dtype != torch.float32

    def native_product(self, x: Tensor) -> Tensor:
        x = x.to(self.input_dtype).float()
        return torch.cat([x @ rows.float().T for rows in slices(self.tensor)], dim=1)

    def rows(self, ids: Tensor) -> Tensor:
        return self.tensor.index_select(0, ids).float()

    def for_kernels(self, kernels: Any) -> KernelWeight:
        tensor, streams = self.tensor, 3 if self.tensor.dtype == torch.bfloat16 else 4
        # The capacity depends on the shape alone. Its unused end takes no memory.
        data = reserve_weight(kernels.packed_capacity(tensor), tensor.nbytes * 3 // 4)
        kernels.pack_weight(data, tensor.contiguous())
        sizes = self.outputs, self.inputs
        return KernelWeight(kernels, PACKED, *sizes, (data,), streams, self.rounds_inputs)

    def as_head(self, kernels: Any) -> Weight:
        packed = self.for_kernels(kernels)
        size = kernels.sketch_capacity(*packed.operands)
        kernels.sketch_weight(sketch := reserve_weight(size, size), *packed.operands)
        return SketchedHead(**vars(packed), sketch=sketch)

    def as_embedding(self, kernels: Any) -> Weight:
        table = self.tensor.clone()  # else it would keep the file mapped
        return KernelWeight(kernels, Layout(rows="copy_rows"), self.outputs, self.inputs, (table,))


@dataclass(eq=False)
class SketchedHead(KernelWeight):
    """A scan of an int8 copy finds the few rows worth computing exactly, so the best logits have
    the bits of the full product (csrc/head/head.cpp)."""

    sketch: Tensor = field(kw_only=True)
    searches = True

    def top_logits(self, x: Tensor, top_k: int, allowed: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.kernels.empty(len(x), top_k)
        ids = self.kernels.empty(logits.shape, dtype=torch.int32)
        self.kernels.top_logits(logits, ids, x, *self.operands, self.sketch, allowed)
        return logits, ids
