"""A checkpoint as transformers saves it."""

from pathlib import Path
from typing import Any

from safetensors import safe_open
from torch import Tensor

from corelm.configs.errors import StartError
from corelm.model.sources.base import Source
from corelm.model.sources.files import USE_UNQUANTIZED, ModelFiles, read_json

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"


class SafetensorsSource(Source):
    # Never code or pickles. The subfolders that some repositories have hold other formats.
    weight_files = ["model*.safetensors", INDEX]
    suits_transformers = True

    def __init__(self, files: ModelFiles) -> None:
        super().__init__(files)
        self._open_files: dict[Path, Any] = {}
        if stated := self.config.get("quantization_config") or self.config.get("quantization"):
            self.read_quantization(stated if isinstance(stated, dict) else {"quant_method": stated})

    @staticmethod
    def claims(files: ModelFiles) -> bool:
        return True

    def read_quantization(self, stated: dict[str, Any]) -> None:
        unnamed = "MLX" if "group_size" in stated else "an unnamed method"
        raise StartError(
            f"this checkpoint is quantized with {stated.get('quant_method', unnamed)}, "
            f"which is not implemented: {USE_UNQUANTIZED}"
        )

    def weight_paths(self) -> list[Path]:
        folder = self.folder
        if (folder / SINGLE).exists():
            return [folder / SINGLE]
        if not (index := folder / INDEX).exists():
            raise StartError(f"{folder} has no {SINGLE} or {INDEX}: only safetensors are read")
        shards = read_json(index).get("weight_map")
        if not isinstance(shards, dict):
            raise StartError(f"{index} needs a weight_map, from each tensor's name to its file's")
        return [folder / shard for shard in sorted(set(map(str, shards.values())))]

    def list_tensors(self, path: Path) -> dict[str, str]:
        with safe_open(path, "pt") as file:
            return {name: file.get_slice(name).get_dtype() for name in file.offset_keys()}

    def read_tensor(self, path: Path, name: str) -> Tensor:
        if path not in self._open_files:
            self._open_files[path] = safe_open(path, "pt")
        return self._open_files[path].get_tensor(name)

    def close(self) -> None:
        """An open file holds on to every page that was read."""
        self._open_files.clear()
