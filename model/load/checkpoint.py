"""Strict reading of safetensors weights."""

from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from corelm.configs.errors import StartError, first_line
from corelm.model.load.hub import read_json

FLOAT_TYPES = ("BF16", "F16", "F32")
# Old checkpoints store this table, which follows from config.json.
DERIVED_SUFFIX = "rotary_emb.inv_freq"


class Checkpoint:
    """Hands out each tensor by name and shape, and knows which were never asked for."""

    def __init__(self, folder: Path, skipped: tuple[str, ...]) -> None:
        """Tensors whose names start with any of `skipped` count as absent."""
        self._files: dict[str, Path] = {}
        self._types: dict[str, str] = {}
        self._open_files: dict[Path, Any] = {}
        for path in _weight_files(folder):
            try:
                with safe_open(path, "pt") as file:
                    names = [name for name in file.offset_keys() if not name.startswith(skipped)]
                    self._list(path, file, names)
            except (SafetensorError, OSError, ValueError, KeyError, TypeError) as error:
                raise StartError(
                    f"{path} is missing, cut off or damaged ({first_line(error)}): fetch it again"
                ) from error
        self._unread = {name for name in self._files if not name.endswith(DERIVED_SUFFIX)}

    def _list(self, path: Path, file: Any, names: list[str]) -> None:
        self._files |= dict.fromkeys(names, path)
        self._types |= {name: file.get_slice(name).get_dtype() for name in names}

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def has_prefix(self, prefix: str) -> bool:
        return any(name.startswith(prefix) for name in self._files)

    def exact_dtype(self) -> torch.dtype:
        """The smallest dtype that holds the model's matrices without rounding."""
        matrices = {kind for name, kind in self._types.items() if name.endswith("_proj.weight")}
        return torch.bfloat16 if matrices <= {"BF16"} else torch.float32

    def read(self, name: str, *shape: int, types: tuple[str, ...] = FLOAT_TYPES) -> Tensor:
        """The tensor as stored. It maps the file, so after `close` its memory goes with it."""
        if name not in self:
            raise StartError(f"the checkpoint lacks the tensor {name}")
        if self._types[name] not in types:
            raise StartError(f"the tensor {name} is {self._types[name]}: use {' or '.join(types)}")
        path = self._files[name]
        if path not in self._open_files:
            self._open_files[path] = safe_open(path, "pt")
        tensor: Tensor = self._open_files[path].get_tensor(name)
        if tensor.shape != shape:
            raise StartError(
                f"the tensor {name} has shape {list(tensor.shape)}, "
                f"but config.json calls for {list(shape)}"
            )
        self._unread.discard(name)
        return tensor

    def close(self) -> None:
        """An open file holds on to every page that was read. Reading opens it again."""
        self._open_files.clear()

    def refuse_leftovers(self) -> None:
        if self._unread:
            raise StartError(
                f"the checkpoint has the tensor {min(self._unread)}, "
                "for which config.json has no place: do the two belong together?"
            )


def _weight_files(folder: Path) -> list[Path]:
    single, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if single.exists():
        return [single]
    if index.exists():
        shards = read_json(index).get("weight_map")
        if not isinstance(shards, dict):
            raise StartError(f"{index} needs a weight_map, from each tensor's name to its file's")
        return [folder / shard for shard in sorted(set(map(str, shards.values())))]
    raise StartError(f"{folder} has no {single.name} or {index.name}: only safetensors are read")
