"""Records a run of kernel calls, to repeat it without the Python and torch in between.

Each kernel flushes the interpreter out of the CPU's caches, so what runs between two kernels
costs many times what it would in a loop. A replay runs almost nothing there.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from torch import Tensor

_recording: ContextVar["Tape | None"] = ContextVar("recording", default=None)


class Tape:
    """Holds on to every argument: a replay reads and writes the tensors of the recorded run."""

    def __init__(self) -> None:
        self.calls: list[tuple[Callable[..., None], tuple[Any, ...]]] = []
        self._buffers: dict[tuple[Any, ...], Tensor] = {}
        self._layers = self._allocations = 0

    @contextmanager
    def record_layer(self) -> Iterator[None]:
        """What a layer allocates must be dead two layers later, when its memory is used again."""
        self._layers, self._allocations = self._layers + 1, 0
        token = _recording.set(self)
        try:
            yield
        finally:
            _recording.reset(token)

    def replay(self) -> None:
        for kernel, args in self.calls:
            kernel(*args)

    def allocate(self, allocator: Callable[..., Tensor], args: tuple[Any, ...]) -> Tensor:
        self._allocations += 1
        key = self._layers % 2, self._allocations, args
        if key not in self._buffers:
            self._buffers[key] = allocator(*args)
        return self._buffers[key]


def taped(kernel: Callable[..., None]) -> Callable[..., None]:
    def call(*args: Any) -> None:
        if tape := _recording.get():
            tape.calls.append((kernel, args))
        kernel(*args)

    return call


def taped_allocator(allocator: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def allocate(*args: Any) -> Tensor:
        tape = _recording.get()
        return tape.allocate(allocator, args) if tape else allocator(*args)

    return allocate
