"""The ways of stretching RoPE to a longer context. transformers computes their frequencies."""

from typing import Any

from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from corelm.configs.errors import not_implemented

ROPE_TYPES = ("linear", "yarn", "llama3", "longrope")


def scaled_rope(source: Any, settings: dict[str, Any], layer_type: str | None) -> tuple[Any, ...]:
    """The fields of a Rope."""
    kind, positions = settings["rope_type"], int(source.max_position_embeddings)
    if kind not in ROPE_TYPES:
        raise not_implemented(f"rope_type {kind}")

    def compute(**options: int) -> tuple[tuple[float, ...], float]:
        frequencies, gain = ROPE_INIT_FUNCTIONS[kind](source, layer_type=layer_type, **options)
        return tuple(frequencies.tolist()), gain

    if kind == "longrope":
        short = int(settings["original_max_position_embeddings"])
        return *compute(seq_len=short + 1), positions, short, compute()[0]
    if kind == "linear" and not layer_type:  # Gemma's limit includes its factor
        positions = int(positions * settings["factor"])
    elif kind == "yarn" and settings.get("factor"):
        stretched = int(settings["original_max_position_embeddings"] * settings["factor"])
        positions = max(positions, stretched)
    return *compute(), positions
