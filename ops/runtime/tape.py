"""Records a run of kernel calls, to repeat it without the Python and torch in between.

Each kernel flushes the interpreter out of the CPU's caches, so what runs between two kernels
costs many times what it would in a loop. A replay runs almost nothing there.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

_recording: ContextVar["Tape | None"] = ContextVar("recording", default=None)
# torch calls these views, but they are how `tolist` and `numpy` hand values to Python.
READS = ("resolve_conj", "resolve_neg", "detach")


class Tape:
    """Holds on to every argument: a replay reads and writes the tensors of the recorded run.

    It holds only kernel calls. If torch itself computed anything, `missed_op` names the first such
    op, and the tape must not be replayed.
    """

    def __init__(self) -> None:
        self.calls: list[tuple[Callable[..., None], tuple[Any, ...]]] = []
        self.missed_op = ""
        self._buffers: dict[tuple[Any, ...], Tensor] = {}
        self._layers = self._allocations = 0

    @contextmanager
    def record_layer(self) -> Iterator[None]:
        """What a layer allocates must be dead two layers later, when its memory is used again."""
        self._layers, self._allocations = self._layers + 1, 0
        token = _recording.set(self)
        try:
            with _TorchWatcher():  # type: ignore[no-untyped-call]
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


class _TorchWatcher(TorchDispatchMode):
    """Tells the tape of any torch op other than an allocation, a view or one of our kernels."""

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # compiled layers stay compiled, and what they leave to torch is still seen

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # skipping Dynamo would import it, which takes seconds

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        tape = _recording.get()
        if tape and not tape.missed_op and _computes(op, args, result):
            tape.missed_op = str(op)
        return result


def _computes(op: Any, args: Any, result: Any) -> bool:
    if op.namespace.startswith("corelm") or op._opname in ("empty", "new_empty", "empty_like"):
        return False
    if not op.is_view or op._opname in READS:
        return True
    # Some views, such as reshape, copy when the strides do not fit.
    view = result if isinstance(result, Tensor) else result[0]
    return bool(view.untyped_storage().data_ptr() != args[0].untyped_storage().data_ptr())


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
