"""Turns two tapes of one step, made with different numbers of tokens, into a replay for any number.

Python between two kernels is slow, as they flush it from the CPU's caches, and it leaves the other
cores idle. So a replay is one call to C++ (csrc/runtime/program.h), unless Inductor wrote
some of its kernels.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from corelm.ops.runtime.tape import Call, NotReplayableError

Inputs = tuple[Tensor | memoryview, ...]


class TapedStep(NamedTuple):
    tokens: int
    inputs: tuple[Tensor, ...]
    calls: Sequence[Call]


class Binding(NamedTuple):
    """What changes in an argument from step to step."""

    input: int = -1  # the step's input that replaces it
    per_token: int = 0  # replay sets its value, or its first axis, to per_token * tokens


class Recording:
    """A replay writes to the tensors of `large`, and takes at most `large.tokens` tokens."""

    def __init__(self, kernels: Any, large: TapedStep, small: TapedStep) -> None:
        if [call.kernel for call in large.calls] != [call.kernel for call in small.calls]:
            raise NotReplayableError("its kernels depend on the number of tokens")
        self._kernels, self._large, self._small_tokens = kernels, large, small.tokens
        self._inputs = {_memory(tensor): index for index, tensor in enumerate(large.inputs)}
        self._stages: list[Callable[[int, Inputs], None]] = []
        self.programs: list[Any] = []
        pairs = zip(large.calls, small.calls, strict=True)
        for is_ours, run in groupby(pairs, lambda pair: bool(pair[0].name)):
            calls = [(call, self._bindings(call, other)) for call, other in run]
            if is_ours:
                self._add_program(calls)
            else:
                self._stages += (partial(_call_from_python, *call) for call in calls)

    def replay(self, tokens: int, inputs: Inputs) -> None:
        for stage in self._stages:
            stage(tokens, inputs)

    def _add_program(self, calls: list[tuple[Call, list[Binding]]]) -> None:
        self.programs.append(program := self._kernels.new_program())
        for call, bindings in calls:
            self._kernels.add_call(program, call.name, call.args, bindings)
        self._stages.append(partial(self._kernels.run_program, program))

    def _bindings(self, call: Call, other: Call) -> list[Binding]:
        return [self._bind(*pair, call.name) for pair in zip(call.args, other.args, strict=True)]

    def _bind(self, large: Any, small: Any, name: str) -> Binding:
        if large is small:
            return Binding()
        if not isinstance(large, Tensor):
            if name and large != small:
                raise NotReplayableError(f"an argument of {name} depends on the number of tokens")
            return Binding(per_token=self._per_token(large, small))
        index = self._inputs.get(_memory(large), -1) if large.numel() else -1
        if index >= 0 and _form(large) != _form(self._large.inputs[index]):
            raise NotReplayableError("a kernel takes a view of an input")
        if not name and large.storage_offset() == small.storage_offset():
            return Binding(index)  # Inductor's kernels take only a tensor's address
        if _form(large)[1:] != _form(small)[1:]:
            raise NotReplayableError("a tensor's layout depends on the number of tokens")
        is_by_token = index < 0 or len(large) == self._large.tokens
        return Binding(index, self._per_token(len(large), len(small)) if is_by_token else 0)

    def _per_token(self, large: Any, small: Any) -> int:
        if large == small:
            return 0
        each = int(large // self._large.tokens)
        if (large, small) != (each * self._large.tokens, each * self._small_tokens):
            raise NotReplayableError("a size is not a multiple of the number of tokens")
        return each


def as_tensor(values: Tensor | memoryview) -> Tensor:
    return values if isinstance(values, Tensor) else torch.from_numpy(np.asarray(values))


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _form(tensor: Tensor) -> tuple[Any, ...]:
    return len(tensor), tensor.shape[1:], tensor.stride(), tensor.storage_offset()


def _call_from_python(call: Call, bindings: list[Binding], tokens: int, inputs: Inputs) -> None:
    args = [*call.args]
    for place, (index, per_token) in enumerate(bindings):
        if index >= 0:
            args[place] = as_tensor(inputs[index])
        elif per_token:
            args[place] = per_token * tokens
    call.kernel(*args)
