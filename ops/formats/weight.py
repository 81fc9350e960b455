"""What every format of a weight matrix offers, and what it becomes for the kernels."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from corelm.configs.rescoring import Rescoring

SLICE = 1 << 20  # weights widened at a time: few enough to stay in cache


class Weight:
    """A matrix [outputs, inputs]. A format needs only `native_product` and `rows`."""

    outputs: int
    inputs: int
    rounds_inputs = True  # whether its product rounds x first
    # For a head: whether it has `top_logits`, and whether its product is rough until `rescore`.
    searches = rescores = False

    def native_product(self, x: Tensor) -> Tensor:
        """x @ weight.T in torch. This is the specification of `multiply`."""
        raise NotImplementedError

    def rows(self, ids: Tensor) -> Tensor:
        """Those rows in float32."""
        raise NotImplementedError

    def multiply(self, out: Tensor, x: Tensor, bias: Tensor) -> None:
        """Fills `out` with x @ weight.T + bias. An empty bias means none."""
        out.copy_(self.native_product(x) + (bias if len(bias) else 0))

    def for_kernels(self, kernels: Any) -> "Weight":
        """A KernelWeight, if the format has kernels."""
        return self

    def as_head(self, kernels: Any) -> "Weight":
        return self.for_kernels(kernels)

    def as_embedding(self, kernels: Any) -> "Weight":
        """For a table that no head shares, and so is only ever read by rows."""
        return self.as_head(kernels)

    def top_logits(self, x: Tensor, top_k: int, allowed: Tensor) -> tuple[Tensor, Tensor]:
        """The largest results, without computing them all. An empty `allowed` allows any token."""
        raise NotImplementedError

    def rescore(
        self, logits: Tensor, x: Tensor, wanted: Tensor, required: Tensor, rule: Rescoring
    ) -> None:
        """Completes, in place, the best logits, the best `wanted` ones, and all `required` ones.

        Those are bitmasks, or empty.
        """


class Layout(NamedTuple):
    """The names of a format's kernels, each of which takes the same operands."""

    linear: str = ""  # (out, x, *operands, bias)
    experts: str = ""  # see Experts.forward_cpu
    rows: str = ""  # (out, *operands, ids)


@dataclass(eq=False)
class KernelWeight(Weight):
    """A matrix of any format, in its kernels' layout."""

    kernels: Any
    layout: Layout
    outputs: int
    inputs: int
    operands: tuple[Tensor, ...]
    streams: int = 1  # equal parts of the first operand, each of which threads divide among them
    rounds_inputs: bool = True

    def multiply(self, out: Tensor, x: Tensor, bias: Tensor) -> None:
        getattr(self.kernels, self.layout.linear)(out, x, *self.operands, bias)

    def rows(self, ids: Tensor) -> Tensor:
        rows = self.kernels.empty(len(ids), self.inputs)
        getattr(self.kernels, self.layout.rows)(rows, *self.operands, ids)
        return rows


def slices(weight: Tensor) -> tuple[Tensor, ...]:
    return weight.split(max(1, SLICE // weight.shape[1]))


def unpack_bitmask(bitmask: Tensor, tokens: int) -> Tensor:
    """From int32 [rows, tokens / 32] to bool [rows, tokens]."""
    ids = torch.arange(tokens)
    return bitmask[:, ids // 32] >> ids % 32 & 1 == 1
