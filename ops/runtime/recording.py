"""Turns two tapes of one step, made with different numbers of tokens, into a replay for any number.

Python between two kernels is slow, as they flush it from the CPU's caches, and it leaves the other
cores idle. So a replay is one call to C++ (csrc/runtime/program.h).
"""

from collections.abc import Sequence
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
        self.programs: list[Any] = []
        self._add_calls([*zip(large.calls, small.calls, strict=True)])

    def replay(self, tokens: int, inputs: Inputs) -> None:
        self._kernels.run_program(self.programs[0], tokens, inputs)

    def _add_calls(self, pairs: list[tuple[Call, Call]]) -> None:
        self.programs.append(program := self._kernels.new_program())
        for call, other in pairs:
            bindings = [self._bind(*a, call.name) for a in zip(call.args, other.args, strict=True)]
            self._kernels.add_call(program, call.name, call.args, bindings)

    def _bind(self, large: Any, small: Any, name: str) -> Binding:
        if large is small:
            return Binding()
        if not isinstance(large, Tensor):
            if large != small:
                raise NotReplayableError(f"an argument of {name} depends on the number of tokens")
            return Binding()
        index = self._input_index(large)
        if _form(large)[1:] != _form(small)[1:]:
            raise NotReplayableError("a tensor's layout depends on the number of tokens")
        is_by_token = index < 0 or len(large) == self._large.tokens
        return Binding(index, self._per_token(len(large), len(small)) if is_by_token else 0)

    def _input_index(self, tensor: Tensor) -> int:
        index = self._inputs.get(_memory(tensor), -1) if tensor.numel() else -1
        if index >= 0 and _form(tensor) != _form(self._large.inputs[index]):
            raise NotReplayableError("a kernel takes a view of an input")
        return index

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
