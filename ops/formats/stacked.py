"""The same projection of every expert, in the kernels' layout (csrc/experts/experts.cpp)."""

from corelm.ops.formats.weight import KernelWeight
from corelm.ops.runtime.memory import untouched


class StackedWeights:
    """Each operand of a format, with one more axis. Memory is taken as the weights are added."""

    def __init__(self, first: KernelWeight, count: int) -> None:
        self.kernel = first.layout.experts
        self.operands = [
            untouched(part.dtype, count, *part.shape, huge_pages=True) for part in first.operands
        ]

    def put(self, index: int, weight: KernelWeight) -> None:
        for stack, part in zip(self.operands, weight.operands, strict=True):
            stack[index].copy_(part)
