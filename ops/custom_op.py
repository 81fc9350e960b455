"""A layer with a form in torch and, optionally, one in C++."""

from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

from corelm.configs.ops import OpConfig
from corelm.ops.runtime.kernels import load_kernels

OpClass = TypeVar("OpClass", bound=type["CustomOp"])


class CustomOp:
    """Runs `forward_native` or `forward_cpu`, chosen once from the config passed in.

    `forward_native` is the specification, the compiler's input and the tests' oracle. Both forms
    take float32 activations with any strides, return new tensors, and leave their arguments alone.
    An op keeps its weights and state in the form that it runs, so it cannot switch later.

    It is no nn.Module, whose calls and attribute lookups would be felt in every decode step.
    """

    registry: ClassVar[dict[str, type["CustomOp"]]] = {}
    name: ClassVar[str]
    # Set where Inductor cannot come near the kernel, which then runs in compiled mode too.
    kernel_in_both_modes: ClassVar[bool] = False
    # Set where the op remembers earlier tokens. Its native form loops, and cannot be compiled.
    has_memory: ClassVar[bool] = False

    def __init__(self, config: OpConfig) -> None:
        self.kernels = load_kernels(config.isa, config.compiled)
        self.uses_kernel = self.kernel_runs_under(config)
        # Unbound: a bound method would be a cycle, and keep dropped weights in memory.
        self.form: Callable[..., Any] = (
            type(self).forward_cpu if self.uses_kernel else type(self).forward_native
        )

    def __call__(self, *args: Any) -> Any:
        return self.form(self, *args)

    def forward_native(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def forward_cpu(self, *args: Any, **kwargs: Any) -> Any:
        return self.forward_native(*args, **kwargs)

    @classmethod
    def has_kernel(cls) -> bool:
        return cls.forward_cpu is not CustomOp.forward_cpu

    @classmethod
    def kernel_runs_under(cls, config: OpConfig) -> bool:
        return cls.has_kernel() and config.enables(cls.name, cls.kernel_in_both_modes)

    @staticmethod
    def register(name: str) -> Callable[[OpClass], OpClass]:
        def add(op: OpClass) -> OpClass:
            if name in CustomOp.registry:
                raise ValueError(f"an op named {name} is already registered")
            op.name = name
            CustomOp.registry[name] = op
            return op

        return add
