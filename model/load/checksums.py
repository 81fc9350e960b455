"""The checksums of a quantized checkpoint (docs/format.md)."""

import json
import zlib
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from corelm.configs.errors import StartError
from corelm.model.load.checkpoint import FLOAT_TYPES, Checkpoint


class VerifiedCheckpoint(Checkpoint):
    def __init__(self, folder: Path, skipped: tuple[str, ...], stated_checksum: int) -> None:
        self._checksums: dict[str, int] = {}  # of the tensors that are yet to be verified
        super().__init__(folder, skipped)
        if stated_checksum != checksum_of_all(self._checksums):
            raise StartError(
                f"the safetensors files in {folder} do not belong with its config.json, or with "
                "each other (the checksum differs): fetch them all again"
            )

    def _list(self, path: Path, file: Any, names: list[str]) -> None:
        super()._list(path, file, names)
        stated = json.loads(file.metadata()["crc32"])
        self._checksums |= {name: stated[name] for name in names}

    def read(self, name: str, *shape: int, types: tuple[str, ...] = FLOAT_TYPES) -> Tensor:
        tensor = super().read(name, *shape, types=types)
        if name in self._checksums and self._checksums.pop(name) != checksum(tensor):
            raise StartError(
                f"{self._files[name]} is damaged ({name} fails its checksum): fetch it again"
            )
        return tensor


def checksum(tensor: Tensor) -> int:
    return zlib.crc32(tensor.flatten().view(torch.uint8).numpy().data)


def checksum_of_all(checksums: dict[str, int]) -> int:
    return zlib.crc32("".join(f"{name} {checksums[name]}\n" for name in sorted(checksums)).encode())
