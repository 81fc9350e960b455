"""A model's config.json, turned once into the numbers that every family needs."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from corelm.configs.errors import StartError

ROPE_TYPES = ("default", "linear", "yarn", "llama3")
POSITIVE_KEYS = {"vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"}
POSITIVE_KEYS |= {"num_attention_heads", "num_key_value_heads", "max_position_embeddings"}
# The keys of config.json that ModelConfig takes care of.
COMMON_KEYS = POSITIVE_KEYS | {"head_dim", "layer_types", "rms_norm_eps", "rope_parameters"}
COMMON_KEYS |= {"tie_word_embeddings", "eos_token_id"}


class Rope(NamedTuple):
    frequencies: tuple[float, ...]
    gain: float  # multiplies cos and sin
    max_positions: int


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
    eos_token_ids: tuple[int, ...]

    @classmethod
    def from_transformers(cls, source: Any) -> "ModelConfig":
        heads, kv_heads = source.num_attention_heads, source.num_key_value_heads
        values = {key: getattr(source, key, None) for key in POSITIVE_KEYS}
        for key, value in (values | {"rope_theta": source.rope_parameters["rope_theta"]}).items():
            if value is not None and not (isinstance(value, int | float) and value > 0):
                raise StartError(f"config.json: {key} must be a number above 0, not {value!r}")
        if source.rms_norm_eps < 0:
            raise StartError("config.json: rms_norm_eps must be at least 0")
        if heads % kv_heads:
            raise not_implemented(
                "a num_attention_heads that is no multiple of num_key_value_heads"
            )
        head_size = getattr(source, "head_dim", None) or source.hidden_size // heads
        layer_types = getattr(source, "layer_types", None)
        return cls(
            source=source,
            vocab_size=source.vocab_size,
            hidden_size=source.hidden_size,
            intermediate_size=source.intermediate_size,
            layer_types=tuple(layer_types or ["full_attention"] * source.num_hidden_layers),
            num_heads=heads,
            num_kv_heads=kv_heads,
            head_size=head_size,
            norm_eps=source.rms_norm_eps,
            tied_head=source.tie_word_embeddings,
            rope=_rope(source, head_size),
            eos_token_ids=eos_token_ids(source.eos_token_id, "config.json"),
        )

    def require(self, key: str, *implemented: Any) -> None:
        """Refuses any other value of a key in config.json."""
        if (value := getattr(self.source, key)) not in implemented:
            raise not_implemented(f"{key} {value}")


def not_implemented(option: str) -> StartError:
    return StartError(f"config.json asks for {option}, which is not implemented")


def eos_token_ids(value: Any, file: str) -> tuple[int, ...]:
    """Config files give one id, a list, or null."""
    ids = value if isinstance(value, list) else [] if value is None else [value]
    if not all(type(token) is int for token in ids):
        raise StartError(f"{file}: eos_token_id is a whole number or a list of them, not {value!r}")
    return tuple(ids)


def _rope(source: Any, head_size: int) -> Rope:
    settings, positions = source.rope_parameters, int(source.max_position_embeddings)
    kind, size = settings["rope_type"], int(head_size * settings.get("partial_rotary_factor", 1))
    if kind not in ROPE_TYPES:
        raise not_implemented(f"rope_type {kind}")
    if size % 2 or not 0 < size <= head_size:
        raise not_implemented(
            f"rotating {size} of {head_size} features (head_dim, partial_rotary_factor)"
        )
    if kind == "default":
        exponents = torch.arange(0, size, 2).float() / size
        frequencies, gain = 1.0 / settings["rope_theta"] ** exponents, 1.0
    else:
        frequencies, gain = ROPE_INIT_FUNCTIONS[kind](source)
    if kind == "linear":
        positions = int(positions * settings["factor"])
    elif kind == "yarn" and settings.get("factor"):
        stretched = int(settings["original_max_position_embeddings"] * settings["factor"])
        positions = max(positions, stretched)
    return Rope(tuple(frequencies.tolist()), gain, positions)
