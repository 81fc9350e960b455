"""What a layer's ops see while calibration text runs through it."""

from collections import Counter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from corelm.model.quantize.products import int8_product
from corelm.ops.attention import PagedAttention
from corelm.ops.custom_op import CustomOp
from corelm.ops.experts import Experts
from corelm.ops.formats.rounding import LEAST_SIZE, balance
from corelm.ops.linear import Linear

BAND = 512  # columns of a moment that one product adds to
# A sequence's first token has activations thousands of times the usual. A model whose rounding
# ignored them would be ruined, but at full size they would drown all else. Both limits are
# multiples of the median length of a token's input.
MOST_LENGTH, MOST_USUAL_LENGTH = 100, 8
FIRST_TOKEN_SIZE = 10  # it counts as this much larger, since every later token attends to it


class InputMoment(NamedTuple):
    moment: Tensor  # the mean of x xᵀ, with lengths cut to MOST_LENGTH
    usual_sizes: Tensor  # each input's root mean square, without the tokens of unusual length
    tokens: int


class MomentSum:
    def __init__(self, kernels: Any, inputs: int) -> None:
        self._kernels = kernels
        self._products = torch.zeros(inputs, inputs)  # the upper half of the sum of x xᵀ
        self._usual_squares, self._tokens = torch.zeros(inputs), 0

    def add(self, x: Tensor, sizes: Tensor | float = 1) -> "MomentSum":
        """Each row counts as `sizes` times as large."""
        lengths = x.norm(dim=1) + LEAST_SIZE
        lengths /= lengths.median()
        self._usual_squares += (lengths <= MOST_USUAL_LENGTH).float() @ x.square()
        self._tokens += len(x)
        factors = (MOST_LENGTH / lengths).clamp(max=sizes)
        # Rounding adds a hundredth of the text's own noise, but large rows would drown the others.
        is_large = factors * lengths > MOST_USUAL_LENGTH
        large = x[is_large] * factors[is_large, None]
        self._products.addmm_(large.T, large)
        features = (x * (factors * ~is_large)[:, None]).T.contiguous()
        for start in range(0, len(features), BAND):
            end = start + BAND
            band = int8_product(self._kernels, features[:end], features[start:end])
            self._products[:end, start:end] += band
        return self

    def finish(self) -> InputMoment:
        moment, tokens = self._products, self._tokens
        for start in range(0, len(moment), BAND):
            end = start + BAND
            moment[end:, start:end] = moment[start:end, end:].T
        return InputMoment(moment.div_(tokens), (self._usual_squares / tokens).sqrt(), tokens)


class InputStatistics:
    """`observe` is for `TextStream.advance`."""

    def __init__(self) -> None:
        self.tokens: Counter[CustomOp] = Counter()
        self._sums: dict[Linear, MomentSum] = {}
        self._routed: dict[Experts, list[tuple[Tensor, ...]]] = {}
        self._squares: dict[PagedAttention, Tensor] = {}  # [query, key, value][kv_heads, head_size]

    def observe(self, positions: Tensor, op: CustomOp, *args: Any) -> Any:
        self.tokens[op] += len(args[0])
        if isinstance(op, Linear) and op.may_be_quantized:
            own = self._sums.get(op) or MomentSum(op.kernels, op.inputs)
            self._sums[op] = own.add(args[0], torch.where(positions == 0, FIRST_TOKEN_SIZE, 1.0))
        elif isinstance(op, Experts):
            self._routed.setdefault(op, []).append(args[:2])
        elif isinstance(op, PagedAttention) and op.cache_spec:
            kv_heads = args[1].shape[1]
            squares = [x.square().sum(0).unflatten(0, (kv_heads, -1)).mean(1) for x in args[:3]]
            self._squares[op] = torch.stack(squares) + self._squares.get(op, 0)
        return op.forward(*args)

    def take_moment(self, op: Linear) -> InputMoment:
        return self._sums.pop(op).finish()

    def take_routed(self, op: Experts) -> list[Tensor]:
        """Every token's input, and its router's logits."""
        return [torch.cat(parts) for parts in zip(*self._routed.pop(op), strict=True)]

    def kv_balance(self, op: PagedAttention) -> Tensor:
        """For an int8 KV cache."""
        queries, keys, values = (self._squares[op] / self.tokens[op]).sqrt()
        return torch.stack([balance(queries, keys), values.clamp(min=LEAST_SIZE)], dim=1)
