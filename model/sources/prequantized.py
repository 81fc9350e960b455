"""What AWQ, GPTQ, compressed-tensors and FP8 checkpoints share: weight = scale * (code - zero).

Integer codes are kept exactly. What the kernels have no format for is rounded to 8 bits.
"""

import logging
import math
import re
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from corelm.configs.errors import StartError
from corelm.model.sources.base import FLOAT_TYPES, Matrix, Shapes
from corelm.model.sources.experts import expert_shapes
from corelm.model.sources.files import USE_UNQUANTIZED
from corelm.model.sources.safetensors import SafetensorsSource
from corelm.model.sources.stored import stem
from corelm.ops.formats.blocks import (
    GROUP,
    IN_ORDER,
    Blocks,
    BlockWeight,
    round_to_bytes,
    zero_point_blocks,
)
from corelm.ops.formats.weight import SLICE, slices

logger = logging.getLogger(__name__)

WHOLE = 1 << 40  # as a size: all of a row, or all rows
FP8_TYPES = ("F8_E4M3", "F8_E5M2")
CODE_BYTES = {"I32": 4, "I8": 1} | dict.fromkeys(FP8_TYPES, 1)
# Inputs are rounded as they come, and the KV cache has its own formats.
UNUSED = re.compile(
    r"\.(weight_shape|(input|output|activation|prob|q|k|v|kv)_(scale|scale_ub|zero_point))$"
)


class Scheme(NamedTuple):
    """One scale serves `rows` outputs by `group` inputs."""

    bits: int
    group: int = WHOLE
    rows: int = 1
    has_zeros: bool = False
    is_float: bool = False

    def scales_shape(self, outputs: int, inputs: int) -> tuple[int, int]:
        return math.ceil(outputs / self.rows), math.ceil(inputs / self.group)

    def misfit(self, inputs: int = WHOLE) -> str:
        """Why no kernel takes it as it is, if none does."""
        if self.is_float:
            return "FP8"
        return f"groups of {self.group}" if self.group % GROUP and self.group < inputs else ""


class Quantized(NamedTuple):
    scheme: Scheme
    codes: Tensor  # [outputs, inputs], uint8 or FP8
    scales: Tensor  # of the scheme's shape, like the zeros
    zeros: Tensor


class ExpertLayout(NamedTuple):
    """Of one projection in all of a layer's experts."""

    is_plain: bool
    is_uniform: bool
    has_order: bool


class PrequantizedSource(SafetensorsSource):
    """The tensors tell which modules are quantized, and by which of the config's schemes.

    A subclass needs `claims`, `read_schemes` and `read_quantized`.
    """

    suits_transformers = False
    code_keys: ClassVar[tuple[str, ...]] = ("weight",)  # a module has one of these tensors
    order_key: ClassVar[str] = "g_idx"  # gives each input's group, if they are not in order

    def read_schemes(self, stated: dict[str, Any]) -> Iterable[Scheme]:
        """Refuses what it cannot follow."""
        raise NotImplementedError

    def read_quantized(self, module: str, outputs: int, inputs: int) -> Quantized:
        raise NotImplementedError

    def read_quantization(self, stated: dict[str, Any]) -> None:
        try:
            self.schemes = set(self.read_schemes(stated))
        except (AttributeError, KeyError, TypeError) as error:
            raise StartError(
                f"the settings of this {self.quantization} checkpoint are not valid ({error!r}): "
                "fetch its config.json again"
            ) from error
        for scheme in self.schemes:
            if scheme.bits not in (4, 8):
                raise self.refusal(f"{scheme.bits} bits")
            if not all(type(size) is int and size > 0 for size in (scheme.group, scheme.rows)):
                raise self.refusal(f"groups of {scheme.group!r} by {scheme.rows!r}")
        self.bits = max(map(_held_bits, self.schemes), default=None)
        self._logged: set[str] = set()
        self._expert_layouts: dict[str, list[ExpertLayout]] = {}

    def refusal(self, what: str) -> StartError:
        return StartError(f"{self.quantization} with {what} is not implemented: {USE_UNQUANTIZED}")

    def open(self, skipped: tuple[str, ...]) -> None:
        super().open(skipped)
        self._unread = {name for name in self._unread if not UNUSED.search(name)}

    def exact_dtype(self) -> torch.dtype:
        """Many float16 checkpoints were made from bfloat16, and still hold only such values."""
        for name in self._plain_matrices():
            if self.types[name] != "BF16":
                parts = slices(self.read_tensor(self.paths[name], name).flatten(0, -2))
                is_exact = all(rows.bfloat16().to(rows.dtype).equal(rows) for rows in parts)
                self.close()
                if not is_exact:
                    return torch.float32
        return torch.bfloat16

    def weight_bytes(self, dtype: torch.dtype) -> int | None:
        if not self.types:
            return None
        growth = max(((_held_bits(own) + 1) / own.bits for own in self.schemes), default=1)
        codes = filter(None, map(self._codes_of, {name.rpartition(".")[0] for name in self.types}))
        stored = sum(math.prod(self.shapes[name]) * CODE_BYTES[self.types[name]] for name in codes)
        plain = sum(math.prod(self.shapes[name]) for name in self._plain_matrices())
        return int(stored * growth) + plain * dtype.itemsize

    def format_of(self, name: str) -> Hashable:
        if not self._codes_of(module := stem(name)):
            return super().format_of(name)
        keys = *self.code_keys, "scales", "weight_scale"
        return tuple(
            (self.types.get(f"{module}.{k}"), self.shapes.get(f"{module}.{k}")) for k in keys
        )

    def matrix(self, shapes: Shapes, kernels: Any) -> Matrix:
        if not any(self._codes_of(stem(name)) for name in shapes):
            return super().matrix(shapes, kernels)
        return self._weight(shapes, self._orders(shapes)[0])

    def tables(self, shapes: Shapes, is_tied: bool, rows: int | None) -> list[Matrix]:
        if not any(self._codes_of(stem(name)) for name in shapes):
            return super().tables(shapes, is_tied, rows)
        tables: list[Matrix] = []
        for name, shape in shapes.items():
            if is_tied and not self.format_of(name):
                continue
            if isinstance(table := self.matrix({name: shape}, None), BlockWeight):
                kept = [Blocks(part.type, part.data[:rows]) for part in table.parts]
                tables.append(BlockWeight(kept, table.inputs, table.order))
            elif isinstance(table, Tensor):
                tables.append(table[:rows])
            self.close()
        return tables

    def expert(self, name: str, index: int, shape: tuple[int, ...], kernels: Any) -> list[Matrix]:
        """The kernel needs one layout for all of a layer's experts."""
        count, *sizes = shape
        if name not in self._expert_layouts:
            every = zip(*(expert_shapes(name, i, *sizes) for i in range(count)), strict=True)
            self._expert_layouts[name] = [*map(self._expert_layout, every)]
        layouts = self._expert_layouts[name]
        if all(layout.is_plain for layout in layouts):
            return super().expert(name, index, shape, kernels)
        return [*map(self._expert_weight, expert_shapes(name, index, *sizes), layouts)]

    def scheme_of(
        self, scales: str, grid: tuple[int, ...], shape: tuple[int, int], schemes: Iterable[Scheme]
    ) -> Scheme:
        """The one that gives a matrix of that `shape` such a `grid` of scales."""
        matches = [scheme for scheme in schemes if scheme.scales_shape(*shape) == grid]
        sizes = {(own.bits, min(own.rows, shape[0]), min(own.group, shape[1])) for own in matches}
        if len(sizes) != 1:
            raise StartError(
                f"the tensor {scales} has shape {[*self.shape_of(scales)]}, which agrees with "
                f"{'several' if sizes else 'none'} of the bits and groups in config.json: "
                "do the two belong together?"
            )
        return min(matches)

    def read_scales(
        self, name: str, shape: tuple[int, int], schemes: Iterable[Scheme]
    ) -> tuple[Scheme, Tensor]:
        """Those of whole matrices and rows are stored with any number of axes."""
        scales = self.tensor(name, *self.shape_of(name), types=(*FLOAT_TYPES, "F8_E8M0")).float()
        scales = scales if scales.ndim > 1 else scales.view(-1, 1)
        return self.scheme_of(name, tuple(scales.shape), shape, schemes), scales

    def shape_of(self, name: str) -> tuple[int, ...]:
        if name not in self.types:
            raise StartError(f"the checkpoint lacks the tensor {name}")
        return self.shapes[name]

    def _codes_of(self, module: str) -> str | None:
        names = (f"{module}.{key}" for key in self.code_keys)
        return next((name for name in names if self.types.get(name) in CODE_BYTES), None)

    def _plain_matrices(self) -> list[str]:
        """Convolutions and the like are always held in float32."""
        floats = [name for name, kind in self.types.items() if kind in FLOAT_TYPES]
        matrices = [n for n in floats if n.endswith(".weight") and len(self.shapes[n]) == 2]
        return matrices + [name for name in floats if name.endswith("_proj")]

    def _groups(self, module: str, inputs: int) -> Tensor:
        """Each input's group. Empty if the checkpoint does not say, or says -1."""
        if (name := f"{module}.{self.order_key}") not in self.types:
            return IN_ORDER
        groups = self.tensor(name, inputs, types=("I32", "I64")).long()
        return IN_ORDER if (groups == -1).all() else groups

    def _orders(self, shapes: Shapes) -> list[Tensor]:
        """For each quantized matrix, the order of the inputs that brings its groups together."""
        quantized = {stem(n): shape[1] for n, shape in shapes.items() if self._codes_of(stem(n))}
        return [_order(self._groups(*each)) for each in quantized.items()]

    def _expert_layout(self, experts: Sequence[Shapes]) -> ExpertLayout:
        orders = [self._orders(shapes) for shapes in experts]
        formats = {tuple(map(self.format_of, shapes)) for shapes in experts}
        share_orders = all(order.equal(own[0]) for own in orders for order in own)
        has_order = any(len(order) for own in orders for order in own)
        return ExpertLayout(not any(orders), len(formats) == 1 and share_orders, has_order)

    def _expert_weight(self, shapes: Shapes, layout: ExpertLayout) -> BlockWeight:
        if layout.is_plain or not layout.is_uniform:
            return self._weight(shapes, IN_ORDER, "experts whose formats or orders differ")
        weight = self._weight(shapes, self._orders(shapes)[0])
        if layout.has_order and not len(weight.order):
            return BlockWeight(weight.parts, weight.inputs, torch.arange(weight.inputs))
        return weight

    def _weight(self, shapes: Shapes, order: Tensor, misfit: str = "") -> BlockWeight:
        parts = [self._blocks(name, shape, order, misfit) for name, shape in shapes.items()]
        return BlockWeight(parts, next(iter(shapes.values()))[1], order)

    def _blocks(self, name: str, shape: tuple[int, ...], order: Tensor, misfit: str) -> Blocks:
        """With its columns in that order. Given a `misfit`, it is rounded in any case."""
        (outputs, inputs), module = shape, stem(name)
        if not self._codes_of(module):
            misfit = misfit or "an unquantized projection fused with quantized ones"
            return self._rounded(module, slices(self.tensor(name, *shape)), order, misfit)
        scheme, codes, scales, zeros = self.read_quantized(module, outputs, inputs)
        in_turn, groups = torch.arange(inputs) // scheme.group, self._groups(module, inputs)
        if len(groups) and not groups.sort().values.equal(in_turn):
            raise StartError(
                f"the tensor {module}.{self.order_key} does not make groups of the size that "
                "config.json gives: do the two belong together?"
            )
        if scheme.rows > 1:
            scales, zeros = (t[torch.arange(outputs) // scheme.rows] for t in (scales, zeros))
        misfit = misfit or scheme.misfit(inputs)
        if not misfit and _order(groups).equal(order):
            group = min(scheme.group, inputs)
            return zero_point_blocks(_in_order(codes, order), scales, zeros, scheme.bits, group)
        groups, count = groups if len(groups) else in_turn, max(1, SLICE // inputs)
        restored = (
            _restore(own, groups)
            for own in zip(*(t.split(count) for t in (codes, scales, zeros)), strict=True)
        )
        misfit = misfit or "fused projections whose inputs are in different orders"
        return self._rounded(module, restored, order, misfit)

    def _rounded(self, module: str, parts: Iterable[Tensor], order: Tensor, misfit: str) -> Blocks:
        rounded = []
        for rows in (_in_order(rows, order).float() for rows in parts):
            rounded.append(blocks := round_to_bytes(rows))
            if misfit not in self._logged:
                self._logged.add(misfit)
                logger.info(
                    "No kernel takes %s, so %s and any like it are rounded to int8. That takes "
                    "8.5 bits a weight, and changes this one by %.1f%%.",
                    misfit,
                    module,
                    100 * (blocks.restore()[:, : rows.shape[1]] - rows).norm() / rows.norm(),
                )
        return Blocks(rounded[0].type, torch.cat([blocks.data for blocks in rounded]))


def unpack(words: Tensor, bits: int, count: int) -> Tensor:
    """The first `count` codes of each row of int32 words, whose lowest bits come first."""
    codes = words.flatten().contiguous().view(torch.uint8).view(len(words), -1)
    if bits == 4:
        codes = torch.stack([codes & 15, codes >> 4], dim=2).flatten(1)
    return codes[:, :count]


def word_count(codes: int, bits: int) -> int:
    return math.ceil(codes * bits / 32)


def group_size(stated: int | None) -> int:
    return WHOLE if stated is None or stated == -1 else stated


def _held_bits(scheme: Scheme) -> int:
    return 8 if scheme.misfit() else scheme.bits


def _order(groups: Tensor) -> Tensor:
    return groups.argsort(stable=True).int() if (groups.diff() < 0).any() else IN_ORDER


def _in_order(matrix: Tensor, order: Tensor) -> Tensor:
    return matrix.gather(1, order.long().expand(matrix.shape)) if len(order) else matrix


def _restore(rows: Sequence[Tensor], groups: Tensor) -> Tensor:
    codes, scales, zeros = rows
    scales, zeros = (t.float().gather(1, groups.expand(codes.shape)) for t in (scales, zeros))
    return (codes.float() - zeros) * scales
