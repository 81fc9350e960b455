"""A model's config.json, turned once into the numbers that every family needs."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from corelm.configs.errors import StartError, not_implemented


class Rope(NamedTuple):
    frequencies: tuple[float, ...]
    gain: float  # multiplies cos and sin
    max_positions: int
    short_length: int = 0  # under LongRoPE, a text of up to so many tokens has other frequencies
    short_frequencies: tuple[float, ...] = ()

    def up_to(self, length: int) -> "Rope":
        return self._replace(max_positions=length)


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    source: Any  # as transformers reads it, for the keys that a family implements itself
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    layer_types: tuple[str, ...]
    num_heads: int
    num_kv_heads: int
    head_size: int
    norm_eps: float
    tied_head: bool
    rope: Rope
    layer_ropes: dict[str, Rope]  # by the type of layer
    eos_token_ids: tuple[int, ...]
    window: int  # the tokens that a sliding layer sees, or 0 for all
    warnings: tuple[str, ...] = ()  # of keys that change nothing
    layer: int = 0  # its index, in a config from `layer_configs`

    def layer_configs(self) -> list["ModelConfig"]:
        return [
            replace(
                self,
                layer=index,
                window=self.window * (kind == "sliding_attention"),
                rope=self.layer_ropes[kind].up_to(self.rope.max_positions),
            )
            for index, kind in enumerate(self.layer_types)
        ]

    def require(self, key: str, *implemented: Any) -> None:
        """Refuses any other value of a key in config.json."""
        if (value := getattr(self.source, key)) not in implemented:
            raise not_implemented(f"{key} {value}")


def eos_token_ids(value: Any, file: str, key: str = "eos_token_id") -> tuple[int, ...]:
    """Config files give one id, a list, or null."""
    ids = value if isinstance(value, list) else [] if value is None else [value]
    if not all(type(token) is int for token in ids):
        raise StartError(f"{file}: {key} is a whole number or a list of them, not {value!r}")
    return tuple(ids)


def require_positive(source: Any, *keys: str) -> None:
    for key in keys:
        value = source[key] if isinstance(source, dict) else getattr(source, key, None)
        if value is not None and not (isinstance(value, int | float) and value > 0):
            raise StartError(f"config.json: {key} must be a number above 0, not {value!r}")
