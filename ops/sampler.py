"""From logits to tokens. Each row is drawn by itself, so no batch can change a draw."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from corelm.ops.custom_op import CustomOp

NO_TOKEN = -1


class Draw(NamedTuple):
    """A row of `settings`, in float64."""

    temperature: float = 1  # above 0: a greedy draw has a top_k of 1
    top_k: int = 1  # 0 for none
    top_p: float = 1
    min_p: float = 0
    stream_high: int = 0  # the halves of 64 bits that stand for the request's seed and choice
    stream_low: int = 0
    position: int = 0
    # Two spans of `adjustments`, applied in this order. Several draws may have the same span.
    biases_start: int = 0
    biases_end: int = 0
    penalties_start: int = 0
    penalties_end: int = 0


@CustomOp.register("sampler")
class TokenSampler(CustomOp):
    """One token for each row of logits, or NO_TOKEN if they hold NaN or +inf, or only -inf.

    With `ids` empty, the logits are the whole vocabulary's, and `allowed` is empty or a bitmask.
    Otherwise `ids` names them, and the head has applied the mask.
    A row of `adjustments` is a token's id, its bias, its repetition penalty, and what is then
    subtracted. Temperature, top_k, min_p and top_p follow, in that order.

    Noise is a pure function of stream, position and token id, and ties go to the lower id, so any
    list of candidates that holds the possible winners gives the same token.
    """

    kernel_in_both_modes = True

    def forward_native(
        self, logits: Tensor, ids: Tensor, allowed: Tensor, settings: Tensor, adjustments: Tensor
    ) -> Tensor:
        draws, tokens = [Draw(*row) for row in settings.tolist()], []
        for row, (values, draw) in enumerate(zip(logits, draws, strict=True)):
            names = ids[row].long() if len(ids) else torch.arange(len(values))
            is_kept = values > -math.inf
            if len(allowed) and not len(ids):
                is_kept &= allowed[row, names // 32] >> names % 32 & 1 == 1
            if not (values.max().isfinite() and is_kept.any()):
                tokens.append(NO_TOKEN)
                continue
            names, order = names[is_kept].sort()
            values = values[is_kept][order]
            for start, end in (draw[-4:-2], draw[-2:]):
                values = _adjust(values, names, adjustments[int(start) : int(end)])
            tokens.append(_draw(values, names, draw))
        return torch.tensor(tokens, dtype=torch.int32)

    def forward_cpu(
        self, logits: Tensor, ids: Tensor, allowed: Tensor, settings: Tensor, adjustments: Tensor
    ) -> Tensor:
        tokens = self.kernels.empty(len(logits), dtype=torch.int32)
        tables = (x.contiguous() for x in (logits, ids, allowed, settings, adjustments))
        self.kernels.sample_tokens(tokens, *tables)
        return tokens


def _adjust(logits: Tensor, ids: Tensor, changes: Tensor) -> Tensor:
    places = torch.searchsorted(ids, changes[:, 0].long()).clamp(max=len(ids) - 1)
    is_found = ids[places] == changes[:, 0]
    places, (_, bias, factor, penalty) = places[is_found], changes[is_found].T
    biased = logits[places] + bias
    adjusted = torch.where(biased > 0, biased / factor, biased * factor) - penalty
    return logits.index_put([places], adjusted.nan_to_num())


def _draw(logits: Tensor, ids: Tensor, draw: Draw) -> int:
    logits, order = logits.sort(descending=True, stable=True)
    scaled = (logits[: int(draw.top_k) or None] - logits[0]) / torch.tensor([draw.temperature])
    scaled = scaled[scaled >= torch.tensor(draw.min_p, dtype=torch.float64).log().float()].double()
    if draw.top_p < 1:
        mass = scaled.exp().cumsum(0)
        scaled = scaled[: int(torch.searchsorted(mass, draw.top_p * mass[-1])) + 1]
    ids = ids[order[: len(scaled)]]
    stream = int(draw.stream_high) << 32 | int(draw.stream_low)
    bits = mix(mix(stream + int(draw.position)) + ids.numpy().astype(np.uint64))
    gumbel_noise = -np.log(-np.log(((bits >> 12) + 0.5) * 2.0**-52))
    return int(ids[(scaled.numpy() + gumbel_noise).argmax()])


def mix(value: int | NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's output function, with its published constants."""
    state: Any = np.array([value % 2**64], np.uint64) if isinstance(value, int) else value
    state = (state + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    state = (state ^ state >> 30) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ state >> 27) * np.uint64(0x94D049BB133111EB)
    return state ^ state >> 31
