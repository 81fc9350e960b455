"""A recording of compiled layers. Python calls Inductor's kernels, between programs of ours."""

from collections.abc import Callable
from functools import partial
from itertools import groupby
from typing import Any

from torch import Tensor

from corelm.ops.runtime.recording import Binding, Inputs, Recording, as_tensor
from corelm.ops.runtime.tape import Call


class CompiledRecording(Recording):
    def replay(self, tokens: int, inputs: Inputs) -> None:
        for stage in self._stages:
            stage(tokens, inputs)

    def _add_calls(self, pairs: list[tuple[Call, Call]]) -> None:
        self._stages: list[Callable[[int, Inputs], None]] = []
        for is_ours, run in groupby(pairs, lambda pair: bool(pair[0].name)):
            if is_ours:
                super()._add_calls([*run])
                self._stages.append(partial(self._kernels.run_program, self.programs[-1]))
                continue
            for call, other in run:
                bindings = [
                    self._bind_inductor(*a) for a in zip(call.args, other.args, strict=True)
                ]
                self._stages.append(partial(_call_from_python, call, bindings))

    def _bind_inductor(self, large: Any, small: Any) -> Binding:
        """Inductor's kernels take sizes as numbers, and of a tensor only its address."""
        if large is small:
            return Binding()
        if not isinstance(large, Tensor):
            return Binding(per_token=self._per_token(large, small))
        if large.storage_offset() != small.storage_offset():
            return self._bind(large, small, "")
        return Binding(self._input_index(large))


def _call_from_python(call: Call, bindings: list[Binding], tokens: int, inputs: Inputs) -> None:
    args = [*call.args]
    for place, (index, per_token) in enumerate(bindings):
        if index >= 0:
            args[place] = as_tensor(inputs[index])
        elif per_token:
            args[place] = per_token * tokens
    call.kernel(*args)
