"""An embedding that no head shares, and so is only ever read by rows."""

from typing import Any

from torch import Tensor

from corelm.ops.formats.plain import PlainWeight, Weight


class TableWeight(Weight):
    def __init__(self, kernels: Any, table: Tensor) -> None:
        self.kernels, self.table = kernels, table
        self.outputs, self.inputs = table.shape

    def rows(self, ids: Tensor) -> Tensor:
        rows = self.kernels.empty(len(ids), self.inputs)
        self.kernels.copy_rows(rows, self.table, ids)
        return rows


def as_embedding(table: Weight, kernels: Any | None) -> Weight:
    """With `kernels`, its rows are read in C++, as a tied table's are if the head runs there."""
    if isinstance(table, PlainWeight):
        table.tensor = table.tensor.clone()  # else it would keep the file mapped
        return TableWeight(kernels, table.tensor) if kernels else table
    return table.for_kernels(kernels) if kernels else table
