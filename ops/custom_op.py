"""A layer with a form in torch and, optionally, one in C++."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, ClassVar, TypeVar

from torch.compiler import is_compiling

from corelm.configs.ops import OpConfig
from corelm.ops.layer import Layer
from corelm.ops.runtime.kernels import load_kernels

OpClass = TypeVar("OpClass", bound=type["CustomOp"])
_interceptor: ContextVar[Callable[..., Any] | None] = ContextVar("interceptor", default=None)


class CustomOp(Layer):
    """Runs `forward_native` or `forward_cpu`, chosen once from the config passed in.

    `forward_native` is the specification, the compiler's input and the tests' oracle. Both forms
    take float32 activations with any strides, return new tensors, and leave their arguments alone.
    An op keeps its weights and cache in the layout of the form that it runs, so it cannot switch.
    """

    registry: ClassVar[dict[str, type["CustomOp"]]] = {}
    name: ClassVar[str]
    # Set where Inductor cannot come near the kernel, which then runs in compiled mode too.
    kernel_in_both_modes: ClassVar[bool] = False

    def __init__(self, ops: OpConfig) -> None:
        self.choose_form(ops)

    def choose_form(self, ops: OpConfig) -> None:
        """Only before the op is loaded."""
        self.kernels = load_kernels(ops.isa, ops.compiled)
        self.uses_kernel = self.kernel_runs_under(ops)

    def __call__(self, *args: Any) -> Any:
        if not is_compiling() and (interceptor := _interceptor.get()):
            return interceptor(self, *args)
        return self.forward(*args)

    def forward(self, *args: Any) -> Any:
        return self.forward_cpu(*args) if self.uses_kernel else self.forward_native(*args)

    def forward_native(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def forward_cpu(self, *args: Any, **kwargs: Any) -> Any:
        return self.forward_native(*args, **kwargs)

    @property
    def tolerance(self) -> float:
        """How far the forms may differ, by sums in another order, as a share of a row's largest."""
        return 5e-4 if self.kernel_in_both_modes else 1e-5

    @classmethod
    def has_kernel(cls) -> bool:
        return cls.forward_cpu is not CustomOp.forward_cpu

    @classmethod
    def kernel_runs_under(cls, ops: OpConfig) -> bool:
        return cls.has_kernel() and ops.enables(cls.name, cls.kernel_in_both_modes)

    @staticmethod
    def register(name: str) -> Callable[[OpClass], OpClass]:
        def add(op: OpClass) -> OpClass:
            if name in CustomOp.registry:
                raise ValueError(f"an op named {name} is already registered")
            op.name = name
            CustomOp.registry[name] = op
            return op

        return add


@contextmanager
def intercept_ops(interceptor: Callable[..., Any]) -> Iterator[None]:
    """On this thread, every call `op(*args)` becomes `interceptor(op, *args)`."""
    token = _interceptor.set(interceptor)
    try:
        yield
    finally:
        _interceptor.reset(token)
