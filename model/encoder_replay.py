"""Runs each of an encoder's layers as one call to C++, in which small ops join their products."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from corelm.model.encoders.base import Encoder, State, Text, pack
from corelm.model.layers import ALL_ROWS
from corelm.model.run.replay import FEW_TOKENS
from corelm.ops.layout import BatchLayout
from corelm.ops.runtime.recording import Recording, TapedStep
from corelm.ops.runtime.tape import NotReplayableError, Tape


class EncoderReplay:
    """For batches of up to `tokens`. Recording raises NotReplayableError."""

    def __init__(self, model: Encoder, kernels: Any, tokens: int) -> None:
        self.tokens = tokens
        large, small = (_tapes(model, count) for count in (tokens, FEW_TOKENS))
        pairs = zip(large, small, strict=True)
        self._layers = [(Recording(kernels, a, b), state) for (a, state), (b, _) in pairs]

    def states(self, state: State, layout: BatchLayout) -> Iterator[State]:
        """After each layer. Each is valid until the one after the next is made."""
        inputs, count = _inputs(state, layout), len(layout.positions)
        for recording, result in self._layers:
            recording.replay(count, inputs)
            yield tuple(part[:count] for part in result)


def checked_replay(model: Encoder, kernels: Any, tokens: int, longest: int) -> EncoderReplay | None:
    """None unless its layers can be recorded, and have the right bits when replayed."""
    try:
        replay = EncoderReplay(model, kernels, tokens)
    except NotReplayableError:
        return None
    texts = [Text([*range(min(length, longest, tokens // 2))]) for length in (3, 2)]
    expected, actual = ([*model.run(texts, "mean", own)][-1] for own in (None, replay.states))
    return replay if np.array_equal(expected, actual) else None  # type: ignore[arg-type]


def _inputs(state: State, layout: BatchLayout) -> tuple[Tensor, ...]:
    return *state, layout.positions, layout.starts, layout.text_lengths


def _tapes(model: Encoder, tokens: int) -> list[tuple[TapedStep, State]]:
    batch, tape, steps = pack([Text([0])] * tokens), Tape({}), []
    state = tuple(torch.empty_like(part) for part in model.embed(batch))
    inputs = _inputs(state, batch.layout)
    with tape.record():
        for layer in model.layers:
            tape.next_layer()
            first, state = len(tape.calls), layer(*state, batch.layout, ALL_ROWS)
            steps.append((TapedStep(tokens, inputs, tape.calls[first:]), state))
    return steps
