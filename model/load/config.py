"""From config.json to a family and its settings. What would be silently ignored is refused."""

import logging
import re
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import fields
from typing import Any

from transformers import AutoConfig, PreTrainedConfig

import corelm.model.families  # noqa: F401  (importing them registers them)
from corelm.configs.errors import StartError, first_line, not_implemented
from corelm.configs.model import COMMON_KEYS, ModelConfig
from corelm.model.layers import CausalLM
from corelm.model.load import stored
from corelm.model.load.hub import USE_UNQUANTIZED
from corelm.model.load.overrides import ROPE_BASICS, ROPE_OBJECTS, apply_overrides, has_two_ropes

logger = logging.getLogger(__name__)

# These bear only on training, or on transformers' own interface.
HARMLESS_KEYS = {field.name for field in fields(PreTrainedConfig)}
HARMLESS_KEYS |= {"attention_dropout", "initializer_range", "use_cache"}
HARMLESS_KEYS |= {"bos_token_id", "pad_token_id"}


def read_model_config(
    raw: dict[str, Any], overrides: Mapping[str, Any]
) -> tuple[type[CausalLM], ModelConfig]:
    """Of a model with several parts, this is the text model. Overrides apply to it too."""
    family = _family(raw | {**overrides})
    try:
        settings = _text_settings(raw)
        if overrides or has_two_ropes(settings):
            settings = apply_overrides(settings, overrides)
        settings = {k: v for k, v in settings.items() if k != "quantization_config"}
        source = AutoConfig.for_model(**deepcopy(settings))  # it writes to what it is given
        config = ModelConfig.from_transformers(source)
        _refuse_unread_keys(family, source)
    except StartError:
        raise
    except Exception as error:  # transformers' validators raise many types
        raise StartError(f"config.json is not valid: {first_line(error)}") from error
    declared = {field.name for field in fields(source)} | {*ROPE_OBJECTS, *ROPE_BASICS}
    for key in sorted(overrides.keys() - declared - raw.keys() - _text_settings(raw).keys()):
        logger.warning("--hf-overrides: %s is no key of this model, so it changes nothing.", key)
    if "sliding_window" not in declared and getattr(source, "sliding_window", None):
        logger.warning("config.json: this family has no sliding_window, so it changes nothing.")
    if others := sorted(set(config.layer_types) - family.layer_types):
        raise not_implemented(f"{', '.join(others)} (layer_types)")
    return family, config


def _family(raw: dict[str, Any]) -> type[CausalLM]:
    named = raw.get("architectures") or []
    named = named if isinstance(named, list) else [named]
    family = CausalLM.registry.get(str(raw.get("model_type")))
    with_heads = {re.sub("(Text)?Model$", "ForCausalLM", str(name)) for name in named}
    if family is None or (named and family.architectures.isdisjoint(with_heads)):
        raise StartError(
            f"config.json: the architecture {named[0] if named else '(unnamed)'} with model_type "
            f"{raw.get('model_type')} is not implemented: use one of the types "
            f"{', '.join(sorted(CausalLM.registry))}. No encoder, such as BERT, is among them."
        )
    quantized = raw.get("quantization_config") or raw.get("quantization")
    if quantized and not stored.is_ours(raw):
        quantized = quantized if isinstance(quantized, dict) else {"quant_method": quantized}
        unnamed = "MLX" if "group_size" in quantized else "an unnamed method"
        raise StartError(
            f"this checkpoint is quantized with {quantized.get('quant_method', unnamed)}, "
            f"which is not implemented: {USE_UNQUANTIZED}"
        )
    return family


def _text_settings(raw: dict[str, Any]) -> dict[str, Any]:
    if not raw.get("text_config"):
        return raw
    if not isinstance(raw["text_config"], dict):
        raise StartError("config.json: text_config must be a JSON object")
    outer = {key: raw[key] for key in ("tie_word_embeddings", "eos_token_id") if raw.get(key)}
    return {"model_type": f"{raw['model_type']}_text"} | raw["text_config"] | outer


def _refuse_unread_keys(family: type[CausalLM], source: Any) -> None:
    """A key is architectural if transformers declares it for this model, or reads it for any."""
    architectural = {field.name: getattr(source, field.name, None) for field in fields(source)}
    if not getattr(source, "is_causal", True):
        architectural["is_causal"] = False
    if (share := source.rope_parameters.get("partial_rotary_factor", 1)) != 1:
        architectural["partial_rotary_factor"] = share
    known = HARMLESS_KEYS | COMMON_KEYS | family.implemented_keys | family.harmless_keys
    for key, value in architectural.items():
        if value is not None and key not in known:
            raise not_implemented(f"{key} {value}")
