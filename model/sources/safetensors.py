"""A checkpoint as transformers saves it."""

import re
from pathlib import Path
from typing import Any

from safetensors import safe_open
from torch import Tensor

from corelm.configs.errors import StartError
from corelm.model.sources.base import Source
from corelm.model.sources.experts import usual_name
from corelm.model.sources.files import USE_UNQUANTIZED, ModelFiles, read_json

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
# Trainers leave these in names: torch.compile's wrapper, and that of TRL's model with a value head.
WRAPPERS = re.compile(r"_orig_mod\.|^pretrained_model\.")
VALUE_HEAD = "v_head."  # it takes no part in the logits


class SafetensorsSource(Source):
    # Never code or pickles. The subfolders that some repositories have hold other formats.
    weight_files = ["model*.safetensors", INDEX]
    suits_transformers = True

    def __init__(self, files: ModelFiles) -> None:
        super().__init__(files)
        self._open_files: dict[Path, Any] = {}
        self._stored_names: dict[str, str] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        if stated := stated_quantization(files):
            self.config = self.config | {"quantization_config": stated}
            self.read_quantization(stated)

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
            parts = {name: file.get_slice(name) for name in file.offset_keys()}
        types = {}
        for stored, part in parts.items():
            name = self.our_name(path, stored)
            if WRAPPERS.search(stored):
                self.suits_transformers = False
            if not name.startswith(VALUE_HEAD):
                self._stored_names[name], types[name] = stored, part.get_dtype()
                self.shapes[name] = tuple(part.get_shape())
        return types

    def our_name(self, path: Path, stored: str) -> str:
        return usual_name(WRAPPERS.sub("", stored))

    def read_tensor(self, path: Path, name: str) -> Tensor:
        if path not in self._open_files:
            self._open_files[path] = safe_open(path, "pt")
        return self._open_files[path].get_tensor(self._stored_names[name])

    def close(self) -> None:
        """An open file holds on to every page that was read."""
        self._open_files.clear()


def stated_quantization(files: ModelFiles) -> dict[str, Any]:
    """From config.json, and from the files that older tools put beside it. Empty if none."""
    config, text = files.config, files.config.get("text_config")
    keys = "quantization_config", "compression_config", "quantization"
    places = [config, text] if isinstance(text, dict) else [config]
    stated: Any = next((place[key] for place in places for key in keys if place.get(key)), {})
    stated = stated if isinstance(stated, dict) else {"quant_method": stated}
    if beside := files.side_config("quantize_config.json") or files.side_config(
        "quant_config.json"
    ):
        return {"quant_method": "awq" if "w_bit" in beside else "gptq"} | beside | stated
    return stated
