"""Lays --hf-overrides over the text model's part of config.json, as if it had been saved so.

RoPE settings that were added to the file by hand, in the other spelling, are merged likewise.
"""

from collections.abc import Iterator, Mapping
from dataclasses import fields
from typing import Any

from corelm.configs.errors import StartError

# transformers 4 saves RoPE's settings under the first name and beside it, 5 all under the second.
ROPE_OBJECTS = ("rope_scaling", "rope_parameters")
ROPE_BASICS = ("rope_theta", "partial_rotary_factor")  # these outlive a change of scaling
# transformers 5 also saves layer_types, which would overrule the keys that it follows from.
LAYER_TYPE_SOURCES = {"use_sliding_window", "max_window_layers", "full_attention_interval"}
LAYER_TYPE_SOURCES |= {"num_hidden_layers"}


def text_settings(raw: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    settings = _text_part(raw)
    if overrides or _has_two_ropes(settings):
        settings = _overridden(settings, overrides)
    return _with_lfm3_rope(settings) if settings.get("model_type") == "lfm3" else settings


def idle_keys(source: Any, raw: dict[str, Any], overrides: Mapping[str, Any]) -> Iterator[str]:
    """A warning for each key that changes nothing. `source` is transformers' config."""
    declared = {field.name for field in fields(source)} | {*ROPE_OBJECTS, *ROPE_BASICS}
    for key in sorted(overrides.keys() - declared - raw.keys() - _text_part(raw).keys()):
        yield f"--hf-overrides: {key} is no key of this model, so it changes nothing."
    if "sliding_window" not in declared and getattr(source, "sliding_window", None):
        yield "config.json: this family has no sliding_window, so it changes nothing."


def _text_part(raw: dict[str, Any]) -> dict[str, Any]:
    if not raw.get("text_config"):
        return raw
    if not isinstance(raw["text_config"], dict):
        raise StartError("config.json: text_config must be a JSON object")
    outer = {key: raw[key] for key in ("tie_word_embeddings", "eos_token_id") if raw.get(key)}
    return {"model_type": f"{raw['model_type']}_text"} | raw["text_config"] | outer


def _with_lfm3_rope(settings: dict[str, Any]) -> dict[str, Any]:
    """LFM3's own code calls `default` what transformers calls `proportional`."""

    def respelled(rope: Any) -> Any:
        is_partial = isinstance(rope, dict) and rope.get("partial_rotary_factor", 1) != 1
        is_default = is_partial and rope.get("rope_type", "default") == "default"
        return rope | {"rope_type": "proportional"} if is_default else rope

    if not (ropes := settings.get("rope_parameters")):
        return settings
    return settings | {"rope_parameters": {kind: respelled(own) for kind, own in ropes.items()}}


def _has_two_ropes(settings: Mapping[str, Any]) -> bool:
    """transformers would then drop one of them, and its base with it, without a word."""
    others = (settings.get(key) for key in ("rope_scaling", *ROPE_BASICS))
    return bool(settings.get("rope_parameters")) and any(others)


def _overridden(settings: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """`settings` are the text model's, so overrides under text_config apply too."""
    overrides = {**overrides, **overrides.get("text_config", {})}
    overrides.pop("text_config", None)
    merged = settings | overrides
    if overrides.keys() & LAYER_TYPE_SOURCES and "layer_types" not in overrides:
        merged.pop("layer_types", None)
    if overrides.keys() & {*ROPE_OBJECTS, *ROPE_BASICS} or _has_two_ropes(settings):
        merged = {k: v for k, v in merged.items() if k not in (*ROPE_OBJECTS, *ROPE_BASICS)}
        merged["rope_parameters"] = _merged_rope(settings, overrides)
    return merged


def _merged_rope(settings: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    old, new = _rope_of(settings, "config.json"), _rope_of(overrides, "--hf-overrides")
    is_cleared = any(name in overrides and not overrides[name] for name in ROPE_OBJECTS)
    rope = _laid_over(old, {"rope_type": "default"} | new if is_cleared else new)
    if new.get("factor", 1) != 1 and rope.get("rope_type", "default") == "default":
        raise StartError("--hf-overrides: a factor for RoPE needs a rope_type, such as yarn")
    return rope


def _rope_of(settings: Mapping[str, Any], source: str) -> dict[str, Any]:
    """RoPE's settings in transformers 5's spelling, however they were written."""
    scaling, parameters = (dict(settings.get(name) or {}) for name in ROPE_OBJECTS)
    for spelling in (scaling, parameters):
        if "type" in spelling:
            spelling.setdefault("rope_type", spelling.pop("type"))
    rope = _laid_over(parameters, scaling)
    for key in ROPE_BASICS:
        if (value := settings.get(key)) is not None and rope.setdefault(key, value) != value:
            raise StartError(f"{source} gives {key} as both {value} and {rope[key]}: keep one")
    return rope


def _laid_over(old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    if new.get("rope_type", old.get("rope_type")) != old.get("rope_type"):
        old = {key: old[key] for key in ROPE_BASICS if key in old}
    return old | new
