"""The metadata and the table of tensors of a GGUF file, or of all the parts of a split one."""

import math
import mmap
import re
import struct
from collections.abc import Container, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType
from torch import Tensor

from corelm.configs.errors import StartError, first_line
from corelm.configs.machine import MIB

MAGIC, VERSIONS = b"GGUF", (2, 3)
MOST_HEADER_BYTES = 64 * MIB  # four times the largest vocabulary's; it bounds a damaged length
FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
ROPE_FACTORS = re.compile(r"rope_(freqs|factors_long|factors_short)\.weight")
Metadata = dict[str, Any]


class Stored(NamedTuple):
    """Where a tensor lies. Each row is a whole number of its type's blocks."""

    path: Path
    offset: int
    type: str
    shape: tuple[int, ...]

    @property
    def kind(self) -> GGMLQuantizationType:
        return GGMLQuantizationType[self.type]

    @property
    def nbytes(self) -> int:
        weights, size = GGML_QUANT_SIZES[self.kind]
        return math.prod(self.shape) // weights * size

    def part(self, first: int, count: int) -> "Stored":
        """A range of its first axis."""
        offset = self.offset + first * self.nbytes // self.shape[0]
        return self._replace(offset=offset, shape=(count, *self.shape[1:]))

    def read(self) -> Tensor:
        """Floats, or rows of bytes. Unlike a map of the file, this keeps none of its pages."""
        data = torch.empty(self.nbytes, dtype=torch.uint8)
        with self.path.open("rb") as file:
            file.seek(self.offset)
            if file.readinto(data.numpy().data) != self.nbytes:
                raise damaged(self.path, "it was cut while it was being read")
        return self._shaped(data)

    def map(self) -> Tensor:
        """The same, of which only the pages that are read take memory."""
        ahead = self.offset % mmap.ALLOCATIONGRANULARITY
        with self.path.open("rb") as file:
            size, start = ahead + self.nbytes, self.offset - ahead
            pages = mmap.mmap(file.fileno(), size, access=mmap.ACCESS_COPY, offset=start)
        return self._shaped(torch.frombuffer(pages, dtype=torch.uint8, offset=ahead))

    def _shaped(self, data: Tensor) -> Tensor:
        return data.view(FLOATS.get(self.type, torch.uint8)).view(*self.shape[:-1], -1)


class Header(NamedTuple):
    metadata: Metadata
    tensors: dict[str, Stored]


def damaged(path: Path, cause: str) -> StartError:
    return StartError(f"{path} is cut off or damaged ({cause}): fetch it again")


def read_headers(paths: Sequence[Path], whole: Container[str]) -> Header:
    """Of a whole model. RoPE's factors are settings, so they move to the metadata."""
    headers = [read_header(path, whole) for path in paths]
    metadata = headers[0].metadata
    for number, (path, (own, _)) in enumerate(zip(paths, headers, strict=True)):
        stated = own.get("split.no", 0), own.get("split.count") or 1
        if stated != (number, len(paths)):
            raise StartError(
                f"{path} has split.no {stated[0]} and split.count {stated[1]}: keep all parts of a "
                "split file in one folder, with names that end as in -00001-of-00002.gguf"
            )
    tensors = {name: stored for _, own in headers for name, stored in own.items()}
    if metadata.get("split.tensors.count", len(tensors)) != len(tensors):
        raise damaged(paths[0], "its parts do not belong together")
    for name in [*filter(ROPE_FACTORS.fullmatch, tensors)]:
        stored = tensors.pop(name)
        if stored.type not in FLOATS or len(stored.shape) > 1 or stored.nbytes > MIB:
            raise damaged(stored.path, f"{name} is no list of factors")
        metadata[name] = stored.read().tolist()
    return Header(metadata, tensors)


def read_header(path: Path, whole: Container[str] = ()) -> Header:
    """An array of strings is given as its length, unless its key is in `whole`."""
    try:
        with path.open("rb") as file:
            if file.read(len(MAGIC)) != MAGIC:
                raise damaged(path, "it does not start with GGUF")
            size = path.stat().st_size
            with mmap.mmap(file.fileno(), min(size, MOST_HEADER_BYTES), prot=mmap.PROT_READ) as top:
                metadata, entries, end = _decode(path, top, whole)
    except StartError:
        raise
    except OSError as error:
        raise StartError(f"cannot read {path}: {error.strerror}") from error
    except (struct.error, OverflowError) as error:
        raise damaged(path, "its header claims more bytes than there are") from error
    except ValueError as error:
        raise damaged(path, first_line(error).rstrip(".")) from error
    alignment = metadata.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
    if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
        raise damaged(path, "general.alignment is no power of two")
    tensors, start, expected = {}, end + -end % alignment, 0
    for name, shape, kind, offset in sorted(entries, key=lambda entry: entry[3]):
        if kind not in GGML_QUANT_SIZES:
            raise StartError(
                f"{path} has the tensor {name[:64]!r} in type {kind}, which the gguf package does "
                "not know: use a file of a common type, such as Q4_K_M"
            )
        stored = Stored(path, start + offset, GGMLQuantizationType(kind).name, shape)
        is_whole = 0 < len(shape) <= 4 and all(shape) and not shape[-1] % GGML_QUANT_SIZES[kind][0]
        if not is_whole or offset != expected or name in tensors:
            raise damaged(path, f"the tensor {name[:64]!r} has an impossible shape or place")
        if stored.offset + stored.nbytes > size:
            raise damaged(path, f"it has {size} bytes, and the tensor {name[:64]!r} ends later")
        tensors[name], expected = stored, offset + stored.nbytes + -stored.nbytes % alignment
    return Header(metadata, tensors)


def _decode(path: Path, top: mmap.mmap, whole: Container[str]) -> tuple[Metadata, list[Any], int]:
    """With transformers' decoders. Its public readers know neither later parts of a split file nor
    Q5_0, and the gguf package's takes many seconds over a vocabulary."""
    from transformers.integrations.gguf import reader  # slow to import

    version, tensor_count, key_count = struct.unpack_from("<IQQ", top, len(MAGIC))
    if version not in VERSIONS:
        raise StartError(f"{path} is GGUF version {version}: use a little-endian file of version 3")
    metadata, at = {}, 24
    for _ in range(key_count):
        key, at = reader._read_string(top, at)
        if not key.isprintable() or not 0 < len(key) < 1024 or key in metadata:
            raise damaged(path, f"it has the key {key[:64]!r}")
        [kind] = struct.unpack_from("<I", top, at)
        metadata[key], at = reader._read_value(top, at + 4, kind, key in whole)
    entries, end = reader._read_tensor_table(top, tensor_count, at)
    return metadata, entries, end
