"""The checkpoints that `corelm quantize` writes. docs/format.md specifies them."""

import json
import math
import zlib
from collections.abc import Hashable, Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from corelm.configs.errors import StartError
from corelm.model.sources.base import Matrix, Shapes
from corelm.model.sources.files import ModelFiles
from corelm.model.sources.safetensors import SafetensorsSource
from corelm.ops.formats.codebook import CodebookWeight, Codes
from corelm.ops.formats.codebook_rounding import stack_codes
from corelm.ops.formats.integer import Bytes, IntegerWeight
from corelm.ops.formats.kv_cache import KVCache
from corelm.ops.formats.rounding import CHUNK, ROTATION
from corelm.ops.formats.scanned_head import ScannedHead

METHOD, VERSION = "corelm", 1
STORED_BITS = (4, 5)
CODE_PLANES = ("fifth_bits", "nibbles")  # the first that a matrix has tells its width


class StoredSource(SafetensorsSource):
    suits_transformers = False

    @staticmethod
    def claims(files: ModelFiles) -> bool:
        stated = files.config.get("quantization_config")
        return isinstance(stated, dict) and stated.get("quant_method") == METHOD

    def read_quantization(self, stated: dict[str, Any]) -> None:
        version, bits = stated.get("version"), stated.get("bits")
        if type(version) is int and version > VERSION:
            raise StartError(
                f"this checkpoint has version {version} of corelm's format, and this corelm reads "
                f"up to version {VERSION}: upgrade corelm"
            )
        if version != VERSION or bits not in STORED_BITS:
            raise StartError(
                f"config.json: quantization_config has version {version!r} and bits {bits!r}, "
                "which `corelm quantize` never writes: fetch it again"
            )
        if type(stated.get("crc32")) is not int:
            raise StartError("config.json: quantization_config lacks its crc32: fetch it again")
        self.bits, self.quantization = int(bits), f"int{int(bits)}"
        self._stated_checksum = stated["crc32"]
        self._checksums: dict[str, int] = {}  # of the tensors that are yet to be verified

    def open(self, skipped: tuple[str, ...]) -> None:
        super().open(skipped)
        if self._stated_checksum != checksum_of_all({n: self._checksums[n] for n in self.types}):
            raise StartError(
                f"the safetensors files in {self.folder} do not belong with its config.json, or "
                "with each other (the checksum differs): fetch them all again"
            )

    def list_tensors(self, path: Path) -> dict[str, str]:
        with safe_open(path, "pt") as file:
            types, stated = super().list_tensors(path), json.loads(file.metadata()["crc32"])
        self._checksums |= {name: stated[name] for name in types}
        return types

    def read_tensor(self, path: Path, name: str) -> Tensor:
        tensor = super().read_tensor(path, name)
        if name in self._checksums and self._checksums.pop(name) != checksum(tensor):
            raise StartError(f"{path} is damaged ({name} fails its checksum): fetch it again")
        return tensor

    def format_of(self, name: str) -> Hashable:
        kinds = (kind for kind in (*CODE_PLANES, "bytes") if f"{stem(name)}.{kind}" in self.types)
        return next(kinds, super().format_of(name))

    def matrix(self, shapes: Shapes, kernels: Any) -> Matrix:
        kind = self.format_of(next(iter(shapes)))
        if kind in CODE_PLANES:
            parts = [self._codes(stem(name), *shape) for name, shape in shapes.items()]
            _require_equal("levels", shapes, [part.levels for part in parts])
            _require_equal("balance", shapes, [part.balance for part in parts])
            return CodebookWeight(stack_codes(parts))
        if kind == "bytes":
            stored = [self._bytes(stem(name), *shape) for name, shape in shapes.items()]
            rows, scales, balances = zip(*stored, strict=True)
            _require_equal("balance", shapes, balances)
            stacked = Bytes(torch.cat(rows), torch.cat(scales), balances[0].clone())
            return IntegerWeight.from_bytes(kernels, stacked)
        return super().matrix(shapes, kernels)

    def tables(self, shapes: Shapes, is_tied: bool, rows: int | None) -> list[Matrix]:
        """Equal tables are stored once, as the embedding, whatever the config says."""
        embedding, head = shapes
        names = [embedding, head] if self.format_of(head) else [embedding]
        tables: list[Matrix] = [self._table(stem(name), shapes[name], rows) for name in names]
        self.close()
        return tables

    def calibrate(self, parent: str, cache: KVCache) -> None:
        """Only an int8 cache has a use for it."""
        balance = self._read(f"{parent}.kv_balance", "F32", cache.data.shape[1], 2, cache.head_size)
        if len(cache.balance):
            cache.balance = balance.clone()

    def _table(self, name: str, shape: tuple[int, ...], kept_rows: int | None) -> ScannedHead:
        codes, rows = self._codes(name, *shape), slice(kept_rows)
        if codes.fifth_bits.shape[1]:
            raise StartError(f"{name} must have 16 levels: quantize the model again")
        fine = self._read(f"{name}.fine", "U8", *codes.nibbles.shape)
        centre = self._read(f"{name}.centre", "F32", shape[1])
        scan = CodebookWeight(stack_codes([codes.select(rows)]))  # a copy
        return ScannedHead(scan, fine[rows].clone(), centre.clone())

    def _codes(self, name: str, outputs: int, inputs: int) -> Codes:
        padded = math.ceil(inputs / ROTATION) * ROTATION
        has_fifth_bits = f"{name}.fifth_bits" in self.types
        fifth_bits = torch.empty(outputs, 0, dtype=torch.uint8)
        if has_fifth_bits:
            fifth_bits = self._read(f"{name}.fifth_bits", "U8", outputs, padded // 8)
        levels = self._read(f"{name}.levels", "I8", 32 if has_fifth_bits else 16).clone()
        if levels.min() < -32 or levels.max() > 31:
            raise StartError(f"{name}.levels must be from -32 to 31: quantize the model again")
        return Codes(
            self._read(f"{name}.nibbles", "U8", outputs, padded // 2),
            fifth_bits,
            self._read(f"{name}.scales", "BF16", outputs, math.ceil(padded / CHUNK)),
            levels,
            self._read(f"{name}.balance", "F32", inputs).clone(),
        )

    def _bytes(self, name: str, outputs: int, inputs: int) -> Bytes:
        padded = math.ceil(inputs / ROTATION) * ROTATION
        return Bytes(
            self._read(f"{name}.bytes", "U8", outputs, padded),
            self._read(f"{name}.scales", "F32", outputs, math.ceil(padded / CHUNK)),
            self._read(f"{name}.balance", "F32", inputs),
        )

    def _read(self, name: str, dtype: str, *shape: int) -> Tensor:
        return self.tensor(name, *shape, types=(dtype,))


def stem(name: str) -> str:
    """What the names of a matrix's tensors start with."""
    return name.removesuffix(".weight")


def checksum(tensor: Tensor) -> int:
    return zlib.crc32(tensor.flatten().view(torch.uint8).numpy().data)


def checksum_of_all(checksums: dict[str, int]) -> int:
    return zlib.crc32("".join(f"{name} {checksums[name]}\n" for name in sorted(checksums)).encode())


def _require_equal(key: str, names: Iterable[str], tensors: Sequence[Tensor]) -> None:
    for name, tensor in zip(names, tensors, strict=True):
        if not tensor.equal(tensors[0]):
            raise StartError(
                f"{stem(name)} must have the {key} of the other projections of its input: "
                "quantize the model again"
            )
