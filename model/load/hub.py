"""From a model's name to a folder with its files."""

import json
import os
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download, snapshot_download

from corelm.configs.errors import StartError, first_line
from corelm.model.load.hub_errors import explain_download_error

# Never code or pickles. The subfolders that some repositories have hold other formats.
WEIGHT_FILES = ["model*.safetensors", "model.safetensors.index.json"]
SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.*",
    "additional_chat_templates/*.jinja",
    *("modules.json", "[0-9]_*/config.json", "*sentence_*.json"),  # sentence-transformers'
]
# Needed only where there is no tokenizer.json, so a cache that lacks them is usable.
VOCABULARY_FILES = ["vocab.json", "merges.txt", "tokenizer.model"]
USE_UNQUANTIZED = (
    "use the model's unquantized safetensors checkpoint, and make it small with --quantization or "
    "`corelm quantize`"
)


def find_config(model: str, revision: str | None, cache_dir: str | None = None) -> Path:
    """The path of config.json, which is all that is downloaded."""
    folder = _local_folder(model, revision, needs_weights=True)
    return (folder or _download_first(model, revision, cache_dir, "config.json")) / "config.json"


def find_model(
    model: str, revision: str | None, cache_dir: str | None = None, with_weights: bool = True
) -> Path:
    """A local folder as it is, or a hub model's folder in the Hugging Face cache."""
    if folder := _local_folder(model, revision, with_weights):
        return folder
    first = "config.json" if with_weights else "tokenizer_config.json"
    folder = _download_first(model, revision, cache_dir, first)
    _download(model, folder.name, cache_dir, SMALL_FILES + (WEIGHT_FILES if with_weights else []))
    if not (folder / "tokenizer.json").exists():
        _download(model, folder.name, cache_dir, VOCABULARY_FILES)
    _list_readable(folder, with_weights)  # another user may have filled the cache
    return folder


def _local_folder(model: str, revision: str | None, needs_weights: bool) -> Path | None:
    """None if `model` is no path, and so must be a name on the hub."""
    folder = Path(model).expanduser()
    is_path = model.startswith(("/", ".", "~")) or os.access(folder, os.F_OK)
    suffixes = {path.suffix for path in _list_readable(folder, needs_weights)} if is_path else set()
    is_gguf = ".gguf" in suffixes or "gguf" in folder.name.lower()
    if needs_weights and is_gguf and ".safetensors" not in suffixes:
        raise StartError(f"{model} is GGUF, which is not implemented: {USE_UNQUANTIZED}")
    if not is_path:
        return None
    if not folder.is_dir():
        raise StartError(f"{model} is not a folder: give the folder that holds config.json")
    if (folder / "adapter_config.json").exists() and not (folder / "config.json").exists():
        raise StartError(f"{model} is a LoRA adapter: merge it into its base model, and serve that")
    if revision:
        raise StartError(f"--revision applies to hub models, but {model} is a folder: drop it")
    return folder


def _list_readable(folder: Path, with_weights: bool) -> list[Path]:
    """Refuses a wanted file that we may not read, which some of its readers would call missing."""
    wanted = SMALL_FILES + VOCABULARY_FILES + (WEIGHT_FILES if with_weights else [])
    try:
        paths = [*folder.iterdir()] if folder.is_dir() else []
        for path in paths:
            if any(map(path.match, wanted)) and path.is_file():
                path.open("rb").close()
    except PermissionError as error:
        raise StartError(
            f"user id {os.geteuid()} may not read {error.filename}: change its permissions"
        ) from error
    return paths


def _download_first(model: str, revision: str | None, cache_dir: str | None, name: str) -> Path:
    """The file's folder is named for its commit. A mirror's index may name one that it lacks."""
    try:
        return Path(hf_hub_download(model, name, revision=revision, cache_dir=cache_dir)).parent
    except Exception as error:  # the hub's client raises from several unrelated families
        raise StartError(explain_download_error(error, model, revision, name)) from error


def _download(model: str, commit: str, cache_dir: str | None, wanted: list[str]) -> None:
    try:
        snapshot_download(model, revision=commit, cache_dir=cache_dir, allow_patterns=wanted)
    except Exception as error:
        raise StartError(
            explain_download_error(error, model, commit, "whole checkpoint")
        ) from error


def read_json(path: Path, encoding: str | None = None) -> dict[str, Any]:
    try:
        content = json.loads(path.read_text(encoding) if encoding else path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise StartError(f"cannot read {path}: {first_line(error)}") from error
    if not isinstance(content, dict):
        raise StartError(f"{path} must hold a JSON object")
    return content
