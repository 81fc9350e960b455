"""What every format of a weight matrix offers, and the format in which a weight is loaded."""

import math
from typing import Any

import torch
from torch import Tensor

SLICE = 1 << 20  # weights widened at a time: few enough to stay in cache


class Weight:
    """A matrix [outputs, inputs] in some format."""

    outputs: int
    inputs: int
    # Whether it has `top_logits`, which finds the largest results without computing them all.
    searches = False
    rescores = False  # whether its product is rough until `rescore` has run

    def native_product(self, x: Tensor) -> Tensor:
        """x @ weight.T in torch. This is the specification of `multiply`."""
        raise NotImplementedError

    def multiply(self, out: Tensor, x: Tensor, bias: Tensor) -> None:
        """Fills `out` with x @ weight.T + bias, in C++. An empty bias means none."""
        raise NotImplementedError

    def rows(self, ids: Tensor) -> Tensor:
        """Those rows in float32, so that an embedding can share the head's weight."""
        raise NotImplementedError

    def top_logits(self, x: Tensor, top_k: int, allowed: Tensor) -> tuple[Tensor, Tensor]:
        """As VocabHead returns them. An empty `allowed` allows every token."""
        raise NotImplementedError

    def rescore(self, logits: Tensor, x: Tensor, wanted: Tensor, required: Tensor) -> None:
        """Completes, in place, the best logits, the best `wanted` ones, and all `required` ones.

        Those are bitmasks, or empty.
        """

    def rough_from(self) -> float:
        """The rank from which a logit may not have been rescored."""
        return math.inf

    def for_kernels(self, kernels: Any) -> "Weight":
        """The same weight in a layout that has `multiply`."""
        return self


class PlainWeight(Weight):
    """An ordinary tensor, for the native form. x is rounded to `input_dtype`, as in the kernel."""

    def __init__(self, tensor: Tensor, input_dtype: torch.dtype = torch.float32) -> None:
        self.tensor, self.input_dtype = tensor, input_dtype
        self.outputs, self.inputs = tensor.shape

    def native_product(self, x: Tensor) -> Tensor:
        x = x.to(self.input_dtype).float()
        return torch.cat([x @ rows.float().T for rows in slices(self.tensor)], dim=1)

    def rows(self, ids: Tensor) -> Tensor:
        return self.tensor[ids].float()


def slices(weight: Tensor) -> tuple[Tensor, ...]:
    return weight.split(max(1, SLICE // weight.shape[1]))
