"""A GGUF file as a source. Its blocks reach the kernels as they are."""

import logging
import math
from collections import Counter
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import gguf
import torch
from torch import Tensor

from corelm.configs.errors import StartError
from corelm.configs.machine import MIB
from corelm.model.sources.base import FLOAT_TYPES, Matrix, Shapes, Source
from corelm.model.sources.experts import expert_shapes
from corelm.model.sources.files import ModelFiles, file_stamps
from corelm.model.sources.gguf.architectures import ARCHITECTURES
from corelm.model.sources.gguf.config import describe, sampling_defaults
from corelm.model.sources.gguf.header import FLOATS, Header, Stored, damaged, read_headers
from corelm.model.sources.gguf.layout import Layout, halves
from corelm.model.sources.gguf.location import find_parts, is_gguf
from corelm.model.sources.gguf.vocabulary import SUPPRESSED, TOKENS, end_token_ids
from corelm.ops.formats.block_head import block_table
from corelm.ops.formats.blocks import (
    GGUF_TYPES,
    IN_ORDER,
    Blocks,
    BlockWeight,
    round_to_bytes,
)
from corelm.ops.formats.plain import PlainWeight
from corelm.ops.formats.weight import slices

logger = logging.getLogger(__name__)

PADDING_BYTES = 9 << 10  # that the kernels' layout adds to a tensor, on average
# It is huge, and read a row at a time. Floats stay in the file, and blocks are held only once.
PER_LAYER_TABLE = "model.embed_tokens_per_layer.weight"


class GGUFSource(Source):
    kind = "gguf"

    def __init__(self, files: ModelFiles) -> None:
        """The config is in the file, so this downloads it."""
        self.files, self._parts = files, find_parts(files)
        self.folder = self.tokenizer_folder = self._parts[0]
        self.stamps = file_stamps(self._parts)
        header, self._end_ids = files.remember("header", _read, self._parts, self.stamps)
        self._metadata = header.metadata
        self.config, self.pooling, self._tensors = describe(self.folder, header)
        self._layout = Layout(ARCHITECTURES[self._metadata["general.architecture"]], self.config)
        kinds = {stored.type: stored for stored in self._tensors.values()}
        for kind in sorted(kinds.keys() - FLOATS):
            _require_decoder(kinds[kind])
            self.quantization = self.kind

    @staticmethod
    def claims(files: ModelFiles) -> bool:
        return is_gguf(files)

    def weight_paths(self) -> list[Path]:
        return self._parts

    def open(self, skipped: tuple[str, ...]) -> None:
        self._tensors = {n: own for n, own in self._tensors.items() if not n.startswith(skipped)}
        self.paths = {name: stored.path for name, stored in self._tensors.items()}
        self.types = {name: stored.type for name, stored in self._tensors.items()}
        self._unread = set(self.types)
        added: Counter[str] = Counter()
        for stored in self._tensors.values():
            if stored.type not in FLOATS and stored.kind not in GGUF_TYPES:
                added[stored.type] += _bytes_in_q8(stored) - stored.nbytes
        if added:
            logger.warning(
                "There is no kernel for %s, so those weights are held in 8 bits, which takes "
                "%d MiB more than in the file. Q4_K_M and IQ4_XS files are held as they are.",
                ", ".join(sorted(added)),
                math.ceil(added.total() / MIB),
            )

    def generation_config(self) -> dict[str, Any]:
        return sampling_defaults(self._metadata) | {"eos_token_id": self._end_ids}

    def exact_dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.quantization else super().exact_dtype()

    def weight_bytes(self, dtype: torch.dtype) -> int | None:
        def held(stored: Stored) -> int:
            if stored.type in FLOATS:
                return math.prod(stored.shape) * (dtype.itemsize if stored.type == "BF16" else 4)
            is_kept = stored.kind in GGUF_TYPES
            return PADDING_BYTES + (stored.nbytes if is_kept else _bytes_in_q8(stored))

        return sum(map(held, self._tensors.values())) if self.quantization else None

    def format_of(self, name: str) -> Hashable:
        return (
            tuple(map(self.types.get, parts)) if (parts := halves(name)) else self.types.get(name)
        )

    def tensor(self, name: str, *shape: int, types: tuple[str, ...] = FLOAT_TYPES) -> Tensor:
        if name.endswith("_bias") and (parts := halves(name)):  # gpt-oss has them in turns
            gate, up = (self.tensor(part, shape[0], shape[1] // 2) for part in parts)
            return torch.stack([gate, up], dim=2).flatten(1)
        if halves(name):
            return self.stack(_in_halves({name: shape}))
        stored = self._find(name, shape)
        tensor = self._floats(name, stored, self._rows(name, stored))
        return self._layout.restore(name, tensor).view(shape)

    def matrix(self, shapes: Shapes, kernels: Any) -> Matrix:
        if not self._has_blocks(shapes := _in_halves(shapes)):
            return self._plain(self.stack(shapes))
        return self._block_weight(shapes)

    def tables(self, shapes: Shapes, is_tied: bool, rows: int | None) -> list[Matrix]:
        """The file has a head only if it is not tied."""
        embedding, head = shapes
        tables: list[Matrix] = []
        for name in [embedding, head] if head in self.types or not is_tied else [embedding]:
            stored = self._find(name, shapes[name])
            stored = stored.part(0, min(rows or stored.shape[0], stored.shape[0]))
            if stored.type in FLOATS:
                tables.append(self._plain(stored.read()))
            else:
                tables.append(block_table(self._blocks(name, stored), stored.shape[1]))
        return tables

    def expert(self, name: str, index: int, shape: tuple[int, ...], kernels: Any) -> list[Matrix]:
        """One kernel runs both of its matrices, so they have one format."""
        gate_up, down = expert_shapes(name, index, *shape[1:])
        if self._has_blocks(gate_up | down):
            return [self._block_weight(gate_up), self._block_weight(down)]
        matrices = self.stack(gate_up), self.stack(down)
        dtype = torch.promote_types(*(matrix.dtype for matrix in matrices))
        return [self._plain(matrix.to(dtype)) for matrix in matrices]

    def _has_blocks(self, shapes: Shapes) -> bool:
        return any(self.types.get(name, "F32") not in FLOATS for name in shapes)

    def _plain(self, tensor: Tensor) -> Matrix:
        """Among blocks, --dtype is the KV cache's, and must not round a matrix such as a router."""
        is_wide = self.quantization and tensor.dtype != torch.bfloat16
        return PlainWeight(tensor.float()) if is_wide else tensor

    def _block_weight(self, shapes: Shapes) -> BlockWeight:
        parts = [self._blocks(name, self._find(name, shape)) for name, shape in shapes.items()]
        name, (_, inputs) = next(iter(shapes.items()))
        order = self._layout.column_order(name)
        return BlockWeight(parts, inputs, IN_ORDER if order is None else order.argsort())

    def _find(self, name: str, shape: tuple[int, ...]) -> Stored:
        """The converter drops axes of length one."""
        if not (stored := self._tensors.get(name)):
            raise damaged(self.folder, f"it has no tensor for {name}")
        if [size for size in stored.shape if size != 1] != [size for size in shape if size != 1]:
            sizes = f"{list(stored.shape)}, but the settings call for {list(shape)}"
            raise damaged(stored.path, f"its tensor for {name} has the shape {sizes}")
        self._unread.discard(name)
        return stored._replace(shape=shape) if len(shape) == 2 else stored

    def _rows(self, name: str, stored: Stored) -> Tensor:
        if name == PER_LAYER_TABLE:
            return stored.map()
        order = self._layout.row_order(name, stored.shape[0])
        return stored.read() if order is None else stored.read()[order]

    def _floats(self, name: str, stored: Stored, rows: Tensor) -> Tensor:
        if stored.type not in FLOATS:
            rows = torch.from_numpy(gguf.dequantize(rows.numpy(), stored.kind))
        return rows if (order := self._layout.column_order(name)) is None else rows[:, order]

    def _blocks(self, name: str, stored: Stored) -> Blocks:
        """Its columns stay in the file's order."""
        rows, kind = self._rows(name, stored), stored.kind
        if stored.type in FLOATS:
            return round_to_bytes(rows)
        if kind in GGUF_TYPES:
            return Blocks(kind, rows)
        parts = [round_to_bytes(Blocks(kind, some).restore()) for some in slices(rows)]
        return Blocks(parts[0].type, torch.cat([part.data for part in parts]))


def _read(parts: list[Path], stamps: Any) -> tuple[Header, list[int]]:
    """All that a later start needs of the header: not the vocabulary."""
    metadata, tensors = read_headers(parts, whole={TOKENS})
    kept = {k: v for k, v in metadata.items() if k == SUPPRESSED or not k.startswith("tokenizer.")}
    return Header(kept, tensors), end_token_ids(metadata)


def _in_halves(shapes: Shapes) -> Shapes:
    own: Shapes = {}
    for name, (rows, *rest) in shapes.items():
        parts = halves(name) or [name]
        own |= dict.fromkeys(parts, (rows // len(parts), *rest))
    return own


def _require_decoder(stored: Stored) -> None:
    block = torch.zeros(1, gguf.GGML_QUANT_SIZES[stored.kind][1], dtype=torch.uint8)
    try:
        Blocks(stored.kind, block).restore()
    except NotImplementedError as error:
        raise StartError(
            f"{stored.path} has tensors in {stored.type}, which the gguf package cannot decode: "
            "use a file of a common type, such as Q4_K_M"
        ) from error


def _bytes_in_q8(stored: Stored) -> int:
    return stored._replace(type="Q8_0").nbytes
