"""The same projection of every expert, in the kernels' layouts (csrc/experts/experts.cpp)."""

from typing import Any

from torch import Tensor

from corelm.ops.formats.codebook import PanelledCodebook
from corelm.ops.formats.packed import PackedWeight
from corelm.ops.formats.plain import PlainWeight, Weight
from corelm.ops.formats.quantized import QuantizedWeight
from corelm.ops.runtime.memory import untouched

# For each format: its kernel, and the attributes that the kernel takes.
FORMATS: dict[type[Weight], tuple[str, tuple[str, ...]]] = {
    PackedWeight: ("packed_experts", ("data",)),
    QuantizedWeight: ("integer_experts", ("codes", "groups", "scales", "balance")),
    PanelledCodebook: ("codebook_experts", ("panels", "scales", "levels", "balance")),
}


class StackedWeights:
    """Each tensor of a format, with one more axis. Memory is taken as the weights are added."""

    def __init__(self, kernels: Any, count: int) -> None:
        self.kernels, self.count = kernels, count
        self.tensors: list[Tensor] = []
        self._added = 0

    def add(self, weight: Weight) -> None:
        if isinstance(weight, PlainWeight):
            weight = PackedWeight(self.kernels, weight.tensor)
        weight = weight.for_kernels(self.kernels)
        kernel, names = FORMATS[type(weight)]
        parts = [getattr(weight, name) for name in names]
        if not self.tensors:
            self.kernel = getattr(self.kernels, kernel)
            self.tensors = [
                untouched(p.dtype, self.count, *p.shape, huge_pages=True) for p in parts
            ]
        for stack, part in zip(self.tensors, parts, strict=True):
            stack[self._added].copy_(part)
        self._added += 1
