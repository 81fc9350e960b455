"""Records the kernel calls that a function would make, without making them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

_recording: ContextVar["Tape | None"] = ContextVar("recording", default=None)
# torch calls these views, but they are how `tolist` and `numpy` hand values to Python.
READS = ("resolve_conj", "resolve_neg", "detach")
Buffers = dict[tuple[Any, ...], Tensor]


class NotReplayableError(Exception):
    """A step does something that a replay could not repeat."""


class Call(NamedTuple):
    kernel: Callable[..., None]
    name: str  # in csrc/registry.h; empty for a kernel that Inductor wrote
    args: tuple[Any, ...]


class Tape:
    """A list of kernel calls. Recording raises NotReplayableError if torch computes anything.

    Tapes that are never replayed at the same time can share their `buffers`.
    """

    def __init__(self, buffers: Buffers) -> None:
        self.calls: list[Call] = []
        self.missed_op = ""
        self._buffers = buffers
        self._layers = self._allocations = 0

    @contextmanager
    def record(self) -> Iterator[None]:
        token = _recording.set(self)
        try:
            with _TorchWatcher():  # type: ignore[no-untyped-call]
                yield
        finally:
            _recording.reset(token)
            self.next_layer()  # also if torch has raised: it was given tensors that nothing filled

    def next_layer(self) -> None:
        """A layer's buffers are reused two layers later. Those from before the first are not."""
        if self.missed_op:
            raise NotReplayableError(f"torch runs {self.missed_op}")
        self._layers, self._allocations = self._layers + 1, 0

    def allocate(self, allocator: Callable[..., Tensor], *args: Any, **options: Any) -> Tensor:
        self._allocations += 1
        key = self._layers and 1 + self._layers % 2, self._allocations, args, *options.values()
        if key not in self._buffers:
            token = _recording.set(None)
            self._buffers[key] = allocator(*args, **options)
            _recording.reset(token)
        return self._buffers[key]


class _TorchWatcher(TorchDispatchMode):
    """Tells the tape of any torch op other than an allocation, a view or one of our kernels."""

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


def taped(kernel: Callable[..., None], name: str = "") -> Callable[..., None]:
    def call(*args: Any) -> None:
        if tape := _recording.get():
            tape.calls.append(Call(kernel, name, args))
        else:
            kernel(*args)

    return call


def taped_allocator(allocator: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def allocate(*args: Any, **options: Any) -> Tensor:
        tape = _recording.get()
        return tape.allocate(allocator, *args, **options) if tape else allocator(*args, **options)

    return allocate
