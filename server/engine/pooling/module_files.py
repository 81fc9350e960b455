"""Refuses what sentence-transformers' files may ask of a module, and we do not follow."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from corelm.configs.errors import StartError
from corelm.model.sources.files import read_json

# Early releases named the Transformer module's file after the family.
FAMILIES = "bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet"
# It hands these on to transformers, where they change the tokens or the model.
HANDED_ON = (
    "tokenizer_args",
    "processor_kwargs",
    "processing_kwargs",
    "config_args",
    "config_kwargs",
)
VECTOR = "sentence_embedding"


def transformer_file(folder: Path) -> Path:
    """It may not exist."""
    paths = [folder / f"sentence_{family}_config.json" for family in FAMILIES]
    return next((path for path in paths if path.exists()), paths[0])


def check_encoders_transformer(folder: Path) -> None:
    if not (path := transformer_file(folder)).exists():
        return
    own = read_json(path)
    for key in HANDED_ON:
        if {*(own.get(key) or ())} - {"trust_remote_code"}:
            raise StartError(f"{path.name}: {key} {own[key]} is not implemented")
    _require(path.name, own, "transformer_task", "feature-extraction", "sequence-classification")
    text = own.get("modality_config", {}).get("text", {})
    _require(path.name, text, "method_output_name", "last_hidden_state", "logits")


def check_wiring(folder: str, own: Mapping[str, Any]) -> None:
    """A module may be told to read or write something other than the pooled vector."""
    _require(f"{folder}/config.json", own, "module_input_name", VECTOR)
    _require(f"{folder}/config.json", own, "module_output_name", VECTOR, "scores")


def _require(file: str, own: Mapping[str, Any], key: str, *allowed: str) -> None:
    if own.get(key) not in (None, *allowed):
        raise StartError(
            f"{file}: {key} {own[key]} is not implemented, only {' or '.join(allowed)}"
        )
