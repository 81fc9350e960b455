"""The families of models, and which one a config.json describes."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from transformers import AutoConfig

from corelm.configs.errors import StartError, first_line
from corelm.configs.model import ModelConfig, refuse_options
from corelm.model.families.qwen3 import Attention
from corelm.model.families.qwen3_5 import GatedAttention, GatedDeltaNet
from corelm.model.load.builder import Mixer
from corelm.model.load.hub import USE_UNQUANTIZED
from corelm.ops import GemmaRMSNorm, RMSNorm


@dataclass(frozen=True)
class Family:
    architectures: tuple[str, ...]
    fixed: Mapping[str, Any]  # fields of ModelConfig on which config.json has no say
    # By the entries of config.json's layer_types.
    mixers: Mapping[str, type[Mixer]] = field(default_factory=lambda: {"full_attention": Attention})
    norm: type[RMSNorm] = RMSNorm
    rotates_in_part: bool = False
    skipped_tensors: tuple[str, ...] = ()  # by the start of their names


QWEN3_5 = Family(
    ("Qwen3_5ForConditionalGeneration", "Qwen3_5ForCausalLM"),
    {"qk_norm": True, "mlp_bias": False},
    {"full_attention": GatedAttention, "linear_attention": GatedDeltaNet},
    GemmaRMSNorm,
    rotates_in_part=True,
    skipped_tensors=("model.visual.", "mtp."),
)
FAMILIES = {  # by model_type
    "qwen3": Family(("Qwen3ForCausalLM",), {"qk_norm": True, "mlp_bias": False}),
    "qwen3_5": QWEN3_5,
    "qwen3_5_text": QWEN3_5,
    "qwen2": Family(
        ("Qwen2ForCausalLM",), {"qkv_bias": True, "output_bias": False, "mlp_bias": False}
    ),
    "llama": Family(("LlamaForCausalLM",), {}),
}


def read_config(raw: dict[str, Any], overrides: Mapping[str, Any]) -> tuple[Family, ModelConfig]:
    """Of a model with several parts, this is the text model. Overrides apply to it too."""
    family = _family(raw | {**overrides})
    try:
        settings = raw | {**overrides}
        if text := raw.get("text_config"):
            defaults = {"model_type": f"{raw['model_type']}_text"}
            settings = defaults | text | {**overrides, **overrides.get("text_config", {})}
            settings.pop("text_config", None)
            if raw.get("tie_word_embeddings") and "tie_word_embeddings" not in overrides:
                settings["tie_word_embeddings"] = True
        config = ModelConfig.from_transformers(AutoConfig.for_model(**settings))
    except StartError:
        raise
    except Exception as error:  # transformers' validators raise many types
        raise StartError(f"config.json is not valid: {first_line(error)}") from error
    others = sorted(set(config.layer_types) - set(family.mixers))
    is_partial = 2 * len(config.rope_frequencies) < config.head_size
    refuse_options(
        {
            f"{', '.join(others)} (use_sliding_window, layer_types)": others,
            "partial_rotary_factor": is_partial and not family.rotates_in_part,
        }
    )
    return family, replace(config, **family.fixed)


def _family(raw: dict[str, Any]) -> Family:
    named = raw.get("architectures") or []
    family = FAMILIES.get(str(raw.get("model_type")))
    if family is None or (named and not any(name in family.architectures for name in named)):
        raise StartError(
            f"the architecture {named[0] if named else '(unnamed)'} with model_type "
            f"{raw.get('model_type')} is not implemented: use a dense (not MoE) language model "
            f"of the type {', '.join(FAMILIES)}"
        )
    if quantized := raw.get("quantization_config") or raw.get("quantization"):
        unnamed = "MLX" if "group_size" in quantized else "an unnamed method"
        raise StartError(
            f"this checkpoint is quantized with {quantized.get('quant_method', unnamed)}, "
            f"which is not implemented: {USE_UNQUANTIZED}"
        )
    return family
