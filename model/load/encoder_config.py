"""From an encoder's config.json to its settings. Unsupported keys raise an error."""

from collections.abc import Mapping
from dataclasses import fields
from types import SimpleNamespace
from typing import Any

from corelm.configs.errors import StartError, first_line, not_implemented
from corelm.configs.model import ModelConfig, Rope, require_positive
from corelm.model.encoders.base import Encoder
from corelm.model.layers import CausalLM
from corelm.model.load.config import COMMON_KEYS, HARMLESS_KEYS, POSITIVE_KEYS, transformers_config
from corelm.model.load.overrides import idle_keys
from corelm.model.load.rope import read_rope


def read_encoder_config(
    raw: dict[str, Any], overrides: Mapping[str, Any]
) -> tuple[type[Encoder], ModelConfig]:
    """The result holds nothing of transformers, so that a warm start need not import it."""
    family = Encoder.registry[{**raw, **overrides}["model_type"]]
    try:
        source = transformers_config(raw, overrides)
        known = HARMLESS_KEYS | COMMON_KEYS | family.known_keys | {family.eps_key}
        for key in (field.name for field in fields(source) if field.name not in known):
            if value := getattr(source, key, None):
                raise not_implemented(f"{key} {value}")
        if getattr(source, "is_causal", False):
            raise not_implemented("is_causal True")
        return family, _model_config(family, source, tuple(idle_keys(source, raw, overrides)))
    except StartError:
        raise
    except Exception as error:  # transformers' validators raise many types
        raise StartError(f"config.json is not valid: {first_line(error)}") from error


def _model_config(family: type[Encoder], source: Any, warnings: tuple[str, ...]) -> ModelConfig:
    require_positive(source, *POSITIVE_KEYS, family.eps_key)
    heads, length = source.num_attention_heads, family.most_tokens(source)
    head_size = getattr(source, "head_dim", None) or source.hidden_size // heads
    kinds = getattr(source, "layer_types", None) or ["full_attention"] * source.num_hidden_layers
    if others := sorted({*kinds} - CausalLM.layer_types):
        raise not_implemented(f"{', '.join(others)} (layer_types)")
    window = source.sliding_window if "sliding_attention" in kinds else None
    require_positive({"half of the window": window}, "half of the window")
    has_rope = hasattr(source, "rope_parameters")
    no_rope = Rope((), 1.0, length)
    return ModelConfig(
        source=SimpleNamespace(**source.to_dict(), num_labels=source.num_labels),
        vocab_size=source.vocab_size,
        hidden_size=source.hidden_size,
        intermediate_size=source.intermediate_size,
        layer_types=tuple(kinds),
        num_heads=heads,
        num_kv_heads=getattr(source, "num_key_value_heads", heads),
        head_size=head_size,
        norm_eps=getattr(source, family.eps_key),
        tied_head=False,
        rope=no_rope,  # it holds the length, and each layer gets its own
        layer_ropes={k: read_rope(source, head_size, k) if has_rope else no_rope for k in kinds},
        eos_token_ids=(),
        window=window or 0,
        warnings=tuple(warning for warning in warnings if "sliding_window" not in warning),
    )
