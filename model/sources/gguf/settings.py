"""Typed access to the keys of a file's architecture, which knows those that nothing asked for."""

import math
import re
import reprlib
from pathlib import Path
from typing import Any

from corelm.configs.errors import StartError
from corelm.model.sources.gguf.header import Header, damaged

Config = dict[str, Any]  # as in config.json
MOST_COUNT = 1 << 30
# Keys that we do not implement, and the values at which they change nothing.
NEUTRAL: dict[str, tuple[Any, ...]] = {
    "attention.causal": (True,),
    "attn_logit_softcapping": (0,),
    "expert_count": (0,),
    "expert_gating_func": (1,),  # softmax
    "expert_group_count": (0, 1),
    "expert_group_used_count": (0, 1),
    "expert_shared_feed_forward_length": (0,),
    "expert_used_count": (0,),
    "expert_weights_norm": (True,),
    "final_logit_softcapping": (0,),
    "rope.scaling.attn_factor": (1,),
    "rope.scaling.factor": (0, 1),
    "rope.scaling.finetuned": (True,),  # false turns Granite's RoPE off
    "rope.scaling.yarn_ext_factor": (-1, 1),
    "rope.scaling.yarn_log_multiplier": (0,),
}


class Settings:
    """A key without a default is required. Only those `by_layer` may differ between layers."""

    def __init__(self, path: Path, header: Header, by_layer: tuple[str, ...]) -> None:
        self.path, (self.metadata, self.tensors), self.by_layer = path, header, by_layer
        self.prefix = f"{self.metadata['general.architecture']}."
        # Weights that were rotated say so outside the architecture's keys.
        self._unread = {k for k in self.metadata if k.startswith(self.prefix) or "hadamard" in k}

    def get(self, key: str, default: Any = None) -> Any:
        self._unread.discard(self.prefix + key)
        return self.metadata.get(self.prefix + key, default)

    def number(self, key: str, default: float | None = None) -> Any:
        """The largest, if there is one for each layer."""
        value = self.get(key, default)
        if isinstance(value, list) and value and type(value[0]) in (int, float):
            if value.count(value[0]) < len(value) and key not in self.by_layer:
                raise self.not_implemented(key)
            value = max(value)
        if type(value) not in (int, float) or not 0 <= value < math.inf:
            raise self.invalid(key)
        return value

    def count(self, key: str, default: int | None = None) -> int:
        """It may be 0 only if its default is."""
        value = self.number(key, default)
        if type(value) is not int or not (default != 0) <= value <= MOST_COUNT:
            raise self.invalid(key)
        return value

    def counts(self, key: str, layers: int) -> list[int]:
        """One for each layer. Some may be 0."""
        largest, value = self.count(key), self.get(key)
        if isinstance(value, list) and (len(value) < layers or min(value) < 0):
            raise self.invalid(key)
        return value[:layers] if isinstance(value, list) else [largest] * layers

    def flags(self, key: str, default: list[bool]) -> list[bool]:
        """One for each layer."""
        value = self.get(key)
        if isinstance(value, list) and len(value) < len(default):
            raise self.invalid(key)
        return [*map(bool, value[: len(default)])] if isinstance(value, list) else default

    def has_tensor(self, pattern: str) -> bool:
        return any(map(re.compile(pattern).fullmatch, self.tensors))

    def invalid(self, key: str) -> StartError:
        value = self.get(key)
        problem = "missing" if value is None else reprlib.repr(value)
        return damaged(self.path, f"{self.prefix}{key} is {problem}")

    def not_implemented(self, key: str) -> StartError:
        key = key if key in self.metadata else self.prefix + key
        value = reprlib.repr(self.metadata.get(key))
        return StartError(f"{self.path} asks for {key} {value}, which is not implemented")

    def refuse_unread(self) -> None:
        for key in sorted(self._unread):
            if self.metadata[key] not in NEUTRAL.get(key.removeprefix(self.prefix), ()):
                raise self.not_implemented(key)
