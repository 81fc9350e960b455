"""From a model's name to a folder with its files."""

import json
import os
from pathlib import Path
from typing import Any

from huggingface_hub import constants, hf_hub_download, snapshot_download
from huggingface_hub.errors import (
    GatedRepoError,
    HfHubHTTPError,
    HFValidationError,
    LocalEntryNotFoundError,
    RemoteEntryNotFoundError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)

from corelm.configs.errors import StartError, first_line

# Never code or pickles. The subfolders that some repositories have hold other formats.
WANTED_FILES = [
    "config.json",
    "generation_config.json",
    "model*.safetensors",
    "model.safetensors.index.json",
    "tokenizer*",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.*",
    "additional_chat_templates/*.jinja",
]
USE_UNQUANTIZED = (
    "use the model's unquantized safetensors checkpoint, with --quantization int8 or int4 to make "
    "it small"
)


def find_model(
    model: str, revision: str | None, cache_dir: str | None = None, with_weights: bool = True
) -> Path:
    """A local folder as it is, or a hub model's folder in the Hugging Face cache."""
    wanted = [name for name in WANTED_FILES if with_weights or "safetensors" not in name]
    folder = Path(model).expanduser()
    is_path = model.startswith(("/", ".", "~")) or os.access(folder, os.F_OK)
    suffixes = {path.suffix for path in _list_readable(folder, wanted)} if is_path else set()
    is_gguf = ".gguf" in suffixes or "gguf" in folder.name.lower()
    if with_weights and is_gguf and ".safetensors" not in suffixes:
        raise StartError(f"{model} is GGUF, which is not implemented: {USE_UNQUANTIZED}")
    if not is_path:
        folder = _download(model, revision, cache_dir, wanted)
        _list_readable(folder, wanted)  # another user may have filled the cache
    elif not folder.is_dir():
        raise StartError(f"{model} is not a folder: give the folder that holds config.json")
    elif revision:
        raise StartError(f"--revision applies to hub models, but {model} is a folder: drop it")
    return folder


def _list_readable(folder: Path, wanted: list[str]) -> list[Path]:
    """Refuses a wanted file that we may not read, which some of its readers would call missing."""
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


def _download(model: str, revision: str | None, cache_dir: str | None, wanted: list[str]) -> Path:
    first = "config.json" if wanted == WANTED_FILES else "tokenizer_config.json"
    try:
        # The commit is the one that a file comes from: a mirror's index may name one that it lacks.
        commit = Path(hf_hub_download(model, first, revision=revision, cache_dir=cache_dir)).parent
        return Path(
            snapshot_download(
                model, revision=commit.name, cache_dir=cache_dir, allow_patterns=wanted
            )
        )
    except RemoteEntryNotFoundError as error:
        raise StartError(f"{model} has no {first}: give a model in transformers' format") from error
    except GatedRepoError as error:
        raise StartError(
            f"{model} is gated: accept its terms on the hub and set HF_TOKEN"
        ) from error
    except RevisionNotFoundError as error:
        raise StartError(f"{model} has no revision {revision}: check --revision") from error
    except (RepositoryNotFoundError, HFValidationError) as error:
        raise StartError(
            f"{model} is neither a folder nor a model on the hub: check the name, or set HF_TOKEN"
        ) from error
    except Exception as error:  # the hub's client raises from several unrelated families
        if constants.HF_HUB_OFFLINE:
            raise StartError(
                f"{model} is not cached: unset HF_HUB_OFFLINE to download it"
            ) from error
        raise StartError(f"cannot download {model}: {_explain(error)}") from error


def _explain(error: Exception) -> str:
    # The client reports most failed look-ups as a lost connection, with the real fault as cause.
    is_lookup = isinstance(error, LocalEntryNotFoundError)
    cause = (error.__cause__ or error) if is_lookup else error
    if isinstance(cause, HfHubHTTPError):
        status = cause.response.status_code
        is_passing = status == 429 or status >= 500
        advice = "try later" if is_passing else "check HF_TOKEN, HF_ENDPOINT and any proxy"
        return f"{constants.ENDPOINT} answered {status}; {advice}, or give a folder"
    advice = "start again"
    if is_lookup:
        advice = f"we cannot reach {constants.ENDPOINT}; check the network, or give a folder"
    elif isinstance(error, OSError) and error.errno:
        advice = "make room in the cache, or set --download-dir to a folder that can be written"
    return f"{first_line(cause).rstrip('.')}; {advice}"


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise StartError(f"cannot read {path}: {first_line(error)}") from error
    if not isinstance(content, dict):
        raise StartError(f"{path} must hold a JSON object")
    return content
