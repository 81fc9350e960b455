"""Lays --hf-overrides over config.json, as if the checkpoint had been saved with those values."""

from collections.abc import Mapping
from typing import Any

# transformers 4 saves RoPE's settings under the first name and beside it, 5 all under the second.
ROPE_OBJECTS = ("rope_scaling", "rope_parameters")
ROPE_BASICS = ("rope_theta", "partial_rotary_factor")  # these outlive a change of scaling
# transformers 5 also saves layer_types, which would overrule the keys that it follows from.
LAYER_TYPE_SOURCES = {"use_sliding_window", "max_window_layers", "full_attention_interval"}


def apply_overrides(settings: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """`settings` are the text model's, so overrides under text_config apply too."""
    overrides = {**overrides, **overrides.get("text_config", {})}
    overrides.pop("text_config", None)
    merged = settings | overrides
    if overrides.keys() & LAYER_TYPE_SOURCES and "layer_types" not in overrides:
        merged.pop("layer_types", None)
    if overrides.keys() & {*ROPE_OBJECTS, *ROPE_BASICS}:
        merged = {k: v for k, v in merged.items() if k not in (*ROPE_OBJECTS, *ROPE_BASICS)}
        merged["rope_parameters"] = _merged_rope(settings, overrides)
    return merged


def _merged_rope(settings: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    old, new = _rope_of(settings), _rope_of(overrides)
    is_cleared = any(name in overrides and not overrides[name] for name in ROPE_OBJECTS)
    if is_cleared or new.get("rope_type", old.get("rope_type")) != old.get("rope_type"):
        old = {key: old[key] for key in ROPE_BASICS if key in old}
    return old | new


def _rope_of(settings: Mapping[str, Any]) -> dict[str, Any]:
    """RoPE's settings in transformers 5's spelling, however they were written."""
    rope = {key: settings[key] for key in ROPE_BASICS if settings.get(key) is not None}
    rope |= settings.get("rope_scaling") or settings.get("rope_parameters") or {}
    if "type" in rope:
        rope.setdefault("rope_type", rope.pop("type"))
    return rope
