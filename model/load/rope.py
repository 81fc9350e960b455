"""RoPE's settings in config.json. transformers computes the frequencies of the scaled kinds."""

from typing import Any

import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from corelm.configs.errors import not_implemented
from corelm.configs.model import Rope, require_positive
from corelm.model.proportional_rope import proportional_rope

ROPE_TYPES = ("linear", "yarn", "llama3", "longrope")


def read_rope(source: Any, head_size: int, layer_type: str = "full_attention") -> Rope:
    """A family may have settings for each type of layer."""
    layer_type = layer_type if layer_type in source.rope_parameters else "full_attention"
    own_type = layer_type if layer_type in source.rope_parameters else None
    settings = source.rope_parameters.get(layer_type, source.rope_parameters)
    require_positive(settings, "rope_theta")
    size = int(head_size * settings.get("partial_rotary_factor", 1))
    if (
        head_size if settings["rope_type"] == "proportional" else size
    ) % 2 or not 0 < size <= head_size:
        raise not_implemented(
            f"rotating {size} of {head_size} features (head_dim, partial_rotary_factor)"
        )
    if settings["rope_type"] == "proportional":
        return proportional_rope(settings, head_size, int(source.max_position_embeddings))
    if own_type and size != head_size:  # no such family of transformers' rotates a part
        raise not_implemented(f"partial_rotary_factor with rope_type {settings['rope_type']}")
    if settings["rope_type"] != "default":
        return Rope(*_scaled_rope(source, settings, own_type))
    frequencies = 1.0 / settings["rope_theta"] ** (torch.arange(0, size, 2).float() / size)
    return Rope(tuple(frequencies.tolist()), 1.0, int(source.max_position_embeddings))


def _scaled_rope(source: Any, settings: dict[str, Any], layer_type: str | None) -> tuple[Any, ...]:
    """The fields of a Rope."""
    kind, positions = settings["rope_type"], int(source.max_position_embeddings)
    if kind not in ROPE_TYPES:
        raise not_implemented(f"rope_type {kind}")

    def compute(**options: int) -> tuple[tuple[float, ...], float]:
        frequencies, gain = ROPE_INIT_FUNCTIONS[kind](source, layer_type=layer_type, **options)
        return tuple(frequencies.tolist()), gain

    if kind == "longrope":
        short = int(settings["original_max_position_embeddings"])
        if settings["short_factor"] == settings["long_factor"]:
            return *compute(), positions
        return *compute(seq_len=short + 1), positions, short, compute()[0]
    if kind == "linear" and not layer_type:  # Gemma's limit includes its factor
        positions = int(positions * settings["factor"])
    elif kind == "yarn" and settings.get("factor"):
        stretched = int(settings["original_max_position_embeddings"] * settings["factor"])
        positions = max(positions, stretched)
    return *compute(), positions
