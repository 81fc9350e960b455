"""From config.json to a family and its settings. Unsupported keys raise an error."""

import re
from collections.abc import Mapping
from dataclasses import fields, replace
from types import SimpleNamespace
from typing import Any

from transformers import AutoConfig, PreTrainedConfig

import corelm.model.families  # noqa: F401  (importing them registers them)
from corelm.configs.errors import StartError, first_line, not_implemented
from corelm.configs.model import ModelConfig, eos_token_ids, require_positive
from corelm.model.layers import CausalLM
from corelm.model.load.nearest import unknown_family, unknown_layers
from corelm.model.load.overrides import idle_keys, text_settings
from corelm.model.load.rope import read_rope

POSITIVE_KEYS = {"vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"}
POSITIVE_KEYS |= {"num_attention_heads", "num_key_value_heads", "max_position_embeddings"}
# The keys of config.json that ModelConfig takes care of.
COMMON_KEYS = POSITIVE_KEYS | {"head_dim", "layer_types", "rms_norm_eps", "rope_parameters"}
COMMON_KEYS |= {"tie_word_embeddings", "eos_token_id", "sliding_window"}
# These bear only on training, or on transformers' own interface.
HARMLESS_KEYS = {field.name for field in fields(PreTrainedConfig)}
HARMLESS_KEYS |= {"attention_dropout", "initializer_range", "use_cache"}
HARMLESS_KEYS |= {"bos_token_id", "pad_token_id"}


def read_model_config(
    raw: dict[str, Any], overrides: Mapping[str, Any]
) -> tuple[type[CausalLM], ModelConfig]:
    """The result holds nothing of transformers, so that a warm start need not import it."""
    if overrides.get("quantization_config"):
        raise StartError("--hf-overrides cannot set quantization_config: use --quantization")
    family = _family(raw | {**overrides})
    try:
        family.adapt_config(source := transformers_config(raw, overrides))
        config = _model_config(source)
        _refuse_unread_keys(family, source)
    except StartError:
        raise
    except Exception as error:  # transformers' validators raise many types
        raise StartError(f"config.json is not valid: {first_line(error)}") from error
    if others := sorted(set(config.layer_types) - family.layer_types):
        raise unknown_layers(source.model_type, others)
    return family, replace(config, warnings=tuple(idle_keys(source, raw, overrides)))


def transformers_config(raw: dict[str, Any], overrides: Mapping[str, Any]) -> Any:
    """Of a model with several parts, this is the text model's. Overrides apply to it too."""
    settings = {
        k: v for k, v in text_settings(raw, overrides).items() if k != "quantization_config"
    }
    # That also copies them, for transformers writes to what it is given.
    return AutoConfig.for_model(**PreTrainedConfig._decode_special_floats(settings))


def _model_config(source: Any) -> ModelConfig:
    heads, kv_heads = source.num_attention_heads, source.num_key_value_heads
    require_positive(source, *POSITIVE_KEYS)
    if source.rms_norm_eps < 0:
        raise StartError("config.json: rms_norm_eps must be at least 0")
    if heads % kv_heads:
        raise not_implemented("a num_attention_heads that is no multiple of num_key_value_heads")
    head_size = getattr(source, "head_dim", None) or source.hidden_size // heads
    declared = {field.name for field in fields(source)}
    window = (source.sliding_window or 0) if "sliding_window" in declared else 0
    alike = ["sliding_attention" if window else "full_attention"] * source.num_hidden_layers
    if "sliding_attention" in (layer_types := getattr(source, "layer_types", None) or alike):
        require_positive({"sliding_window": window}, "sliding_window")
    keys = {key: getattr(source, key, None) for key in sorted({*declared, *source.attribute_map})}
    return ModelConfig(
        source=SimpleNamespace(**keys | source.to_dict()),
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
        layer_ropes={kind: read_rope(source, head_size, kind) for kind in sorted({*layer_types})},
        eos_token_ids=eos_token_ids(source.eos_token_id, "config.json"),
        window=window if "sliding_attention" in layer_types else 0,
    )


def _family(raw: dict[str, Any]) -> type[CausalLM]:
    named = raw.get("architectures") or []
    named = named if isinstance(named, list) else [named]
    family = CausalLM.registry.get(str(raw.get("model_type")))
    with_heads = {re.sub("(Text)?Model$", "ForCausalLM", str(name)) for name in named}
    if family is None or (named and family.architectures.isdisjoint(with_heads)):
        raise unknown_family(str(raw.get("model_type")), named)
    return family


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
