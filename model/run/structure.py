"""What compiled code assumes of a layer: everything but the values in its tensors."""

import hashlib
from types import FunctionType, ModuleType
from typing import Any

from torch import Tensor

from corelm.configs.model import Rope
from corelm.ops.layer import Layer
from corelm.ops.rotary import RotaryEmbedding
from corelm.ops.runtime.kernels import Kernels

NO_AXES, FIRST_AXIS, ALL_AXES = slice(0), slice(1), slice(None)


class Structure:
    """Layers with the same `digest` can run the same graph, each on its own `tensors`.

    It covers classes, attributes, and each tensor's dtype, shape, strides and identity with others.
    It leaves out the layers' paths, and the sizes that follow free memory: those of caches, and
    the length of a rotary table.
    """

    def __init__(self, layer: Layer) -> None:
        self.tensors: list[Tensor] = []  # all but the empty ones
        self.dynamic_axes: list[range] = []  # of each tensor
        self._seen: dict[int, int] = {}
        self.digest = hashlib.sha256(repr(self._describe(layer, NO_AXES)).encode()).hexdigest()

    def _describe(self, value: Any, dynamic: slice) -> Any:
        if isinstance(value, int | float | str | type | ModuleType | None):
            return value
        if isinstance(value, Rope):
            return value.up_to(0)
        if isinstance(value, Kernels):
            return value.level
        if isinstance(value, list | tuple):
            return type(value), [self._describe(item, dynamic) for item in value]
        if isinstance(value, dict):
            return {key: self._describe(item, dynamic) for key, item in value.items()}
        if isinstance(value, FunctionType):
            captured = [cell.cell_contents for cell in value.__closure__ or ()], value.__defaults__
            name = value.__module__, value.__qualname__, value.__code__.co_firstlineno
            return name, self._describe(captured, dynamic)
        if isinstance(value, Tensor) and not value.numel():
            return value.dtype, value.shape
        if not hasattr(value, "__dict__") or (callable(value) and not isinstance(value, Layer)):
            return value  # if its repr holds an address, the layer is only compiled more often
        if id(value) in self._seen:
            return "same as", self._seen[id(value)]
        self._seen[id(value)] = len(self._seen)
        if isinstance(value, Tensor):
            return self._describe_tensor(value, dynamic)
        return type(value), self._describe_attributes(value, dynamic)

    def _describe_tensor(self, tensor: Tensor, dynamic: slice) -> Any:
        axes = range(tensor.ndim)[dynamic if tensor.is_contiguous() else NO_AXES]
        self.tensors.append(tensor)
        self.dynamic_axes.append(axes)
        shape = [None if axis in axes else size for axis, size in enumerate(tensor.shape)]
        return tensor.dtype, shape, "contiguous" if axes else tensor.stride()

    def _describe_attributes(self, owner: Any, dynamic: slice) -> dict[str, Any]:
        attributes, own_axes = dict(sorted(vars(owner).items())), {}
        if isinstance(owner, Layer):
            attributes.pop("path", None)
            if owner.cache_spec:
                own_axes["cache"] = ALL_AXES
            if isinstance(owner, RotaryEmbedding):
                own_axes["cos_sin"] = FIRST_AXIS
        return {
            name: self._describe(value, own_axes.get(name, dynamic))
            for name, value in attributes.items()
        }
