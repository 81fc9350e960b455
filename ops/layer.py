"""What a model is made of: layers that declare their tensors and caches, and hold no data yet."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Parameter(NamedTuple):
    """A tensor of the checkpoint. Parameters with the same key are stacked along the first axis."""

    key: str  # the keyword under which `Layer.load` gets it
    name: str  # in the checkpoint; {self}, {parent} and {outside} the decoder stand for paths
    shape: tuple[int, ...]
    is_matrix: bool = False  # `load` gets a matrix as a Weight, in the format of the settings


class KVSpec(NamedTuple):
    """A cache of keys and values for every token."""

    kv_heads: int
    head_size: int
    window: int = 0  # if set, only so many of the latest tokens are needed


class StateSpec(NamedTuple):
    """A float32 state of fixed size for each sequence."""

    shape: tuple[int, ...]


class Layer:
    """A constructor states shapes. The loader then calls `load`, and sets `cache` by `cache_spec`.

    It is no nn.Module, whose calls and attribute lookups would be felt in every decode step.
    """

    path = ""  # such as layers.0.self_attn, once the model is declared
    parameters: tuple[Parameter, ...] = ()
    cache_spec: KVSpec | StateSpec | None = None
    cache: Any
    sparse_weights = idle_weights = 0  # beside its parameters; and those that a token leaves out

    def __call__(self, *args: Any) -> Any:
        return self.forward(*args)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def declare(self, key: str, *shape: int, name: str = "") -> None:
        """Asks for a tensor, by default the one whose name is this layer's path and `key`."""
        self.parameters = (*self.parameters, Parameter(key, name or f"{{self}}.{key}", shape))

    def declare_matrix(self, outputs: int, inputs: int, name: str = "{self}.weight") -> None:
        self.parameters = (*self.parameters, Parameter("weight", name, (outputs, inputs), True))

    def load(self, *args: Any, **tensors: Any) -> None:
        """Takes the declared tensors. By default each becomes an attribute, in float32."""
        for key, tensor in tensors.items():
            setattr(self, key, owned_float32(tensor))

    def children(self) -> list["Layer"]:
        """The layers that its attributes hold, also within lists, tuples and dicts."""
        return [child for _, child in _layers_in(vars(self))]

    def walk(self) -> Iterator["Layer"]:
        """This layer and all below it."""
        yield self
        for child in self.children():
            yield from child.walk()

    def assign_paths(self) -> None:
        for name, child in _layers_in(vars(self)):
            child.path = f"{self.path}{name}".lstrip(".")
            child.assign_paths()


def owned_float32(tensor: Tensor) -> Tensor:
    """A copy, because a checkpoint's tensor keeps its file mapped."""
    return tensor.to(torch.float32, copy=True)


def _layers_in(value: Any, name: str = "") -> Iterator[tuple[str, Layer]]:
    if isinstance(value, Layer):
        yield name, value
    elif isinstance(value, dict) or type(value) in (list, tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _layers_in(item, f"{name}.{key}")
