"""A model's config.json, turned once into the numbers that every family needs."""

from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple

import torch

from corelm.configs.errors import StartError, not_implemented
from corelm.configs.rope_scaling import scaled_rope

POSITIVE_KEYS = {"vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"}
POSITIVE_KEYS |= {"num_attention_heads", "num_key_value_heads", "max_position_embeddings"}
# The keys of config.json that ModelConfig takes care of.
COMMON_KEYS = POSITIVE_KEYS | {"head_dim", "layer_types", "rms_norm_eps", "rope_parameters"}
COMMON_KEYS |= {"tie_word_embeddings", "eos_token_id", "sliding_window"}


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
    eos_token_ids: tuple[int, ...]
    window: int  # the tokens that a sliding layer sees, or 0 for all
    layer: int = 0  # its index, in a config from `layer_configs`

    @classmethod
    def from_transformers(cls, source: Any) -> "ModelConfig":
        heads, kv_heads = source.num_attention_heads, source.num_key_value_heads
        require_positive(source, *POSITIVE_KEYS)
        if source.rms_norm_eps < 0:
            raise StartError("config.json: rms_norm_eps must be at least 0")
        if heads % kv_heads:
            raise not_implemented(
                "a num_attention_heads that is no multiple of num_key_value_heads"
            )
        head_size = getattr(source, "head_dim", None) or source.hidden_size // heads
        declared = {field.name for field in fields(source)}
        window = (source.sliding_window or 0) if "sliding_window" in declared else 0
        alike = ["sliding_attention" if window else "full_attention"] * source.num_hidden_layers
        if "sliding_attention" in (layer_types := getattr(source, "layer_types", None) or alike):
            require_positive({"sliding_window": window}, "sliding_window")
        return cls(
            source=source,
            vocab_size=source.vocab_size,
            hidden_size=source.hidden_size,
            intermediate_size=getattr(source, "intermediate_size", 0),
            layer_types=tuple(layer_types),
            num_heads=heads,
            num_kv_heads=kv_heads,
            head_size=head_size,
            norm_eps=source.rms_norm_eps,
            tied_head=source.tie_word_embeddings,
            rope=read_rope(source, head_size),
            eos_token_ids=eos_token_ids(source.eos_token_id, "config.json"),
            window=window if "sliding_attention" in layer_types else 0,
        )

    def layer_configs(self) -> list["ModelConfig"]:
        return [
            replace(self, layer=index, window=self.window * (kind == "sliding_attention"))
            for index, kind in enumerate(self.layer_types)
        ]

    def require(self, key: str, *implemented: Any) -> None:
        """Refuses any other value of a key in config.json."""
        if (value := getattr(self.source, key)) not in implemented:
            raise not_implemented(f"{key} {value}")


def eos_token_ids(value: Any, file: str) -> tuple[int, ...]:
    """Config files give one id, a list, or null."""
    ids = value if isinstance(value, list) else [] if value is None else [value]
    if not all(type(token) is int for token in ids):
        raise StartError(f"{file}: eos_token_id is a whole number or a list of them, not {value!r}")
    return tuple(ids)


def read_rope(source: Any, head_size: int, layer_type: str = "full_attention") -> Rope:
    """A family may have settings for each type of layer."""
    own_type = layer_type if layer_type in source.rope_parameters else None
    settings = source.rope_parameters.get(layer_type, source.rope_parameters)
    require_positive(settings, "rope_theta")
    size = int(head_size * settings.get("partial_rotary_factor", 1))
    if size % 2 or not 0 < size <= head_size:
        raise not_implemented(
            f"rotating {size} of {head_size} features (head_dim, partial_rotary_factor)"
        )
    if settings["rope_type"] != "default":
        return Rope(*scaled_rope(source, settings, own_type))
    frequencies = 1.0 / settings["rope_theta"] ** (torch.arange(0, size, 2).float() / size)
    return Rope(tuple(frequencies.tolist()), 1.0, int(source.max_position_embeddings))


def require_positive(source: Any, *keys: str) -> None:
    for key in keys:
        value = source[key] if isinstance(source, dict) else getattr(source, key, None)
        if value is not None and not (isinstance(value, int | float) and value > 0):
            raise StartError(f"config.json: {key} must be a number above 0, not {value!r}")
