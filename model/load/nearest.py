"""Refuses a model that is not implemented, and names the nearest one that is."""

from collections.abc import Sequence

from corelm.configs.errors import StartError
from corelm.configs.nearest_model import nearest_advice
from corelm.model.encoders.base import Encoder
from corelm.model.layers import CausalLM


def unknown_family(model_type: str, architectures: Sequence[object]) -> StartError:
    known = sorted({*CausalLM.registry, *Encoder.registry})
    return StartError(
        f"config.json: the architecture {architectures[0] if architectures else '(unnamed)'} with "
        f"model_type {model_type} is not implemented. {nearest_advice(model_type)}, or another of "
        f"the types {', '.join(known)}"
    )


def unknown_layers(model_type: str, kinds: Sequence[str]) -> StartError:
    return StartError(
        f"config.json asks for {', '.join(kinds)} (layer_types), which is not implemented for "
        f"{model_type}. {nearest_advice(model_type)}"
    )
