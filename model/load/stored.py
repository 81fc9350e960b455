"""Reads the checkpoints that `corelm quantize` writes. docs/format.md specifies them."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from corelm.configs.engine import EngineConfig
from corelm.configs.errors import StartError
from corelm.model.load.checkpoint import Checkpoint
from corelm.model.load.checksums import VerifiedCheckpoint
from corelm.ops.formats.codebook import CodebookWeight, Codes
from corelm.ops.formats.codebook_rounding import stack_codes
from corelm.ops.formats.kv_cache import KVCache
from corelm.ops.formats.plain import Weight
from corelm.ops.formats.quantized import Bytes
from corelm.ops.formats.rounding import CHUNK, ROTATION
from corelm.ops.formats.scanned_head import ScannedHead
from corelm.ops.layer import KVSpec

METHOD, VERSION = "corelm", 1
STORED_BITS = (4, 5)
STACKED_EXPERTS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


def is_ours(config: Mapping[str, Any]) -> bool:
    stated = config.get("quantization_config")
    return isinstance(stated, dict) and stated.get("quant_method") == METHOD


def open_checkpoint(
    folder: Path, skipped: tuple[str, ...], config: Mapping[str, Any]
) -> Checkpoint:
    if is_ours(config):
        return VerifiedCheckpoint(folder, skipped, config["quantization_config"]["crc32"])
    return Checkpoint(folder, skipped)


def with_stored_quantization(settings: EngineConfig, stated: Mapping[str, Any]) -> EngineConfig:
    """`stated` is the checkpoint's quantization_config."""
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
    if settings.weight_bits not in (None, bits):
        raise StartError(f"this checkpoint is in int{bits} already: leave --quantization out")
    return replace(settings, quantization=f"int{int(bits)}")


def stem(name: str) -> str:
    """What the names of a matrix's tensors start with."""
    return name.removesuffix(".weight")


def has_matrix(checkpoint: Checkpoint, name: str) -> bool:
    return f"{stem(name)}.nibbles" in checkpoint


def has_bytes(checkpoint: Checkpoint, name: str) -> bool:
    return f"{stem(name)}.bytes" in checkpoint


def read_matrix(checkpoint: Checkpoint, shapes: Mapping[str, tuple[int, ...]]) -> CodebookWeight:
    """The named matrices, stacked."""
    parts = [_read_codes(checkpoint, stem(name), *shape) for name, shape in shapes.items()]
    _require_equal("levels", shapes, [part.levels for part in parts])
    _require_equal("balance", shapes, [part.balance for part in parts])
    return CodebookWeight(stack_codes(parts))


def read_bytes(checkpoint: Checkpoint, shapes: Mapping[str, tuple[int, ...]]) -> Bytes:
    """The named 8-bit matrices, stacked."""
    parts = [_read_bytes(checkpoint, stem(name), *shape) for name, shape in shapes.items()]
    rows, scales, balances = zip(*parts, strict=True)
    _require_equal("balance", shapes, balances)
    return Bytes(torch.cat(rows), torch.cat(scales), balances[0].clone())


def read_tables(
    checkpoint: Checkpoint, shapes: Mapping[str, tuple[int, ...]], kept_rows: int | None
) -> list[Weight]:
    """The embedding's table, and the head's if it has one of its own."""
    embedding, head = shapes
    names = [embedding, head] if has_matrix(checkpoint, head) else [embedding]
    tables: list[Weight] = [_read_table(checkpoint, n, shapes[n], kept_rows) for n in names]
    checkpoint.close()
    return tables


def _read_table(
    checkpoint: Checkpoint, name: str, shape: tuple[int, ...], kept_rows: int | None
) -> ScannedHead:
    codes, rows = _read_codes(checkpoint, stem(name), *shape), slice(kept_rows)
    if codes.fifth_bits.shape[1]:
        raise StartError(f"{stem(name)} must have 16 levels: quantize the model again")
    fine = _read(checkpoint, f"{stem(name)}.fine", "U8", *codes.nibbles.shape)
    centre = _read(checkpoint, f"{stem(name)}.centre", "F32", shape[1])
    scan = CodebookWeight(stack_codes([codes.select(rows)]))  # a copy
    return ScannedHead(scan, fine[rows].clone(), centre.clone())


def restore(checkpoint: Checkpoint, name: str, shape: tuple[int, ...]) -> Tensor:
    """What the checkpoint holds in place of the original's tensor."""
    experts, _, kind = name.rpartition(".")
    if kinds := STACKED_EXPERTS.get(kind):  # transformers holds all experts in one tensor
        names = (f"{experts}.{i}.{own}.weight" for i in range(shape[0]) for own in kinds)
        parts = [restore(checkpoint, own, (shape[1] // len(kinds), shape[2])) for own in names]
        return torch.cat(parts).view(shape)
    if has_bytes(checkpoint, name):
        return read_bytes(checkpoint, {name: shape}).restore()
    if not has_matrix(checkpoint, name):
        return checkpoint.read(name, *shape)
    is_table = f"{stem(name)}.fine" in checkpoint
    matrix = (
        _read_table(checkpoint, name, shape, None)
        if is_table
        else read_matrix(checkpoint, {name: shape})
    )
    return torch.cat([matrix.rows(ids) for ids in torch.arange(shape[0]).split(1024)])


def load_kv_balance(checkpoint: Checkpoint, parent: str, cache: KVCache, spec: KVSpec) -> None:
    """Only an int8 cache has a use for it."""
    balance = _read(checkpoint, f"{parent}.kv_balance", "F32", spec.kv_heads, 2, spec.head_size)
    if len(cache.balance):
        cache.balance = balance.clone()


def _read_codes(checkpoint: Checkpoint, name: str, outputs: int, inputs: int) -> Codes:
    padded = math.ceil(inputs / ROTATION) * ROTATION
    has_fifth_bits = f"{name}.fifth_bits" in checkpoint
    fifth_bits = torch.empty(outputs, 0, dtype=torch.uint8)
    if has_fifth_bits:
        fifth_bits = _read(checkpoint, f"{name}.fifth_bits", "U8", outputs, padded // 8)
    levels = _read(checkpoint, f"{name}.levels", "I8", 32 if has_fifth_bits else 16).clone()
    if levels.min() < -32 or levels.max() > 31:
        raise StartError(f"{name}.levels must be from -32 to 31: quantize the model again")
    return Codes(
        _read(checkpoint, f"{name}.nibbles", "U8", outputs, padded // 2),
        fifth_bits,
        _read(checkpoint, f"{name}.scales", "BF16", outputs, math.ceil(padded / CHUNK)),
        levels,
        _read(checkpoint, f"{name}.balance", "F32", inputs).clone(),
    )


def _read_bytes(checkpoint: Checkpoint, name: str, outputs: int, inputs: int) -> Bytes:
    padded = math.ceil(inputs / ROTATION) * ROTATION
    return Bytes(
        _read(checkpoint, f"{name}.bytes", "U8", outputs, padded),
        _read(checkpoint, f"{name}.scales", "F32", outputs, math.ceil(padded / CHUNK)),
        _read(checkpoint, f"{name}.balance", "F32", inputs),
    )


def _require_equal(key: str, names: Iterable[str], tensors: Sequence[Tensor]) -> None:
    for name, tensor in zip(names, tensors, strict=True):
        if not tensor.equal(tensors[0]):
            raise StartError(
                f"{stem(name)} must have the {key} of the other projections of its input: "
                "quantize the model again"
            )


def _read(checkpoint: Checkpoint, name: str, dtype: str, *shape: int) -> Tensor:
    return checkpoint.read(name, *shape, types=(dtype,))
