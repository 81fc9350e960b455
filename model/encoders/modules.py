"""The sentence-transformers modules that change an encoder's pooled vector."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from corelm.configs.errors import StartError
from corelm.configs.ops import OpConfig
from corelm.model.encoders.base import ExactLinear
from corelm.model.naming import rooted
from corelm.ops.encoding import Activation, LayerNorm
from corelm.ops.layer import Layer

KINDS = ("Dense", "LayerNorm")
FUNCTIONS = {"Tanh": "tanh", "GELU": "gelu", "ReLU": "relu", "SiLU": "silu", "Identity": ""}


class Module(NamedTuple):
    kind: str
    folder: str
    settings: dict[str, Any]  # its config.json


def declare_modules(modules: Sequence[Module], width: int, ops: OpConfig) -> Iterator[Layer]:
    for kind, folder, own in modules:
        if kind == "LayerNorm":
            yield rooted(f"{folder}.norm", LayerNorm(ops, width, 1e-5))
            continue
        function = str(own.get("activation_function", "Tanh")).rpartition(".")[2]
        if function not in FUNCTIONS or own.get("use_residual"):
            option = "use_residual" if function in FUNCTIONS else function
            raise StartError(f"{folder}/config.json: {option} is not implemented")
        if type(outputs := own.get("out_features")) is not int or outputs < 1:
            raise StartError(f"{folder}/config.json: out_features must be a whole number above 0")
        yield rooted(f"{folder}.linear", ExactLinear(ops, width, outputs, own.get("bias", True)))
        if FUNCTIONS[function]:
            yield Activation(ops, FUNCTIONS[function])
        width = outputs
