"""Refuses a model that is not implemented, and names the nearest one that is."""

from collections.abc import Sequence

from corelm.configs.errors import StartError
from corelm.model.encoders.base import Encoder
from corelm.model.layers import CausalLM

DEFAULT = "Qwen/Qwen3-4B"
# By a part of the model_type, in order: a model of the same makers, or for the same job.
NEAREST = {
    "bert": "sentence-transformers/all-MiniLM-L6-v2",
    "gemma": "google/gemma-4-E2B-it",
    "granite": "ibm-granite/granite-4.0-micro",
    "lfm": "LiquidAI/LFM2-1.2B",
    "olmo": "allenai/Olmo-3-7B-Instruct",
    "tral": "mistralai/Ministral-3-3B-Instruct-2512",
    "phi": "microsoft/Phi-4-mini-instruct",
    "llama": "meta-llama/Llama-3.2-3B-Instruct",
    "smol": "HuggingFaceTB/SmolLM3-3B",
    "gpt": "openai/gpt-oss-20b",
    "moe": "Qwen/Qwen3.5-35B-A3B",
    "qwen": "Qwen/Qwen3.5-4B",
}


def unknown_family(model_type: str, architectures: Sequence[object]) -> StartError:
    known = sorted({*CausalLM.registry, *Encoder.registry})
    return StartError(
        f"config.json: the architecture {architectures[0] if architectures else '(unnamed)'} with "
        f"model_type {model_type} is not implemented. {_advice(model_type)}, or another of the "
        f"types {', '.join(known)}"
    )


def unknown_layers(model_type: str, kinds: Sequence[str]) -> StartError:
    return StartError(
        f"config.json asks for {', '.join(kinds)} (layer_types), which is not implemented for "
        f"{model_type}. {_advice(model_type)}"
    )


def _advice(model_type: str) -> str:
    nearest = next((name for part, name in NEAREST.items() if part in model_type.lower()), DEFAULT)
    return f"Use the nearest that works, {nearest}"
