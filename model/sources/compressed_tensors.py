"""Checkpoints in the compressed-tensors format, which llm-compressor writes."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from corelm.model.sources.base import FLOAT_TYPES
from corelm.model.sources.files import ModelFiles
from corelm.model.sources.prequantized import (
    FP8_TYPES,
    WHOLE,
    PrequantizedSource,
    Quantized,
    Scheme,
    group_size,
    unpack,
    word_count,
)
from corelm.model.sources.safetensors import stated_quantization

FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized")


class CompressedTensorsSource(PrequantizedSource):
    """Codes and zeros are signed. Where they are packed, half their range has been added."""

    quantization = "compressed-tensors"
    code_keys = ("weight_packed", "weight")
    order_key = "weight_g_idx"

    @staticmethod
    def claims(files: ModelFiles) -> bool:
        method = stated_quantization(files).get("quant_method")
        return method in ("compressed-tensors", "compressed_tensors")

    def read_schemes(self, stated: dict[str, Any]) -> Iterator[Scheme]:
        if (sparsity := (stated.get("sparsity_config") or {}).get("format", "dense")) != "dense":
            raise self.refusal(f"the sparsity {sparsity}")
        if stated.get("transform_config"):
            raise self.refusal("rotations (transform_config)")
        if stated.get("moe_sparsity_config"):
            raise self.refusal("pruned experts (moe_sparsity_config)")
        for group in (stated.get("config_groups") or {}).values():
            if weights := group.get("weights"):
                if (packing := group.get("format") or stated["format"]) not in (
                    *FORMATS,
                    "mixed-precision",
                ):
                    raise self.refusal(f"the format {packing}")
                yield self._scheme(weights)

    def read_quantized(self, module: str, outputs: int, inputs: int) -> Quantized:
        is_packed, name = f"{module}.weight_packed" in self.types, f"{module}.weight"
        is_float = self.types.get(name) in FP8_TYPES
        schemes = {own for own in self.schemes if own.is_float == is_float}
        if is_packed:
            words = self.shape_of(f"{name}_packed")[1:]
            schemes = {own for own in schemes if (word_count(inputs, own.bits),) == words}
        else:
            schemes = {own._replace(bits=8) for own in schemes}
        scheme, scales = self.read_scales(f"{name}_scale", (outputs, inputs), schemes)
        if is_packed:
            packed = self.tensor(f"{name}_packed", outputs, *words, types=("I32",))
            codes = unpack(packed, scheme.bits, inputs)
        else:
            codes = self.tensor(name, outputs, inputs, types=("I8", *FP8_TYPES))
            codes = codes if is_float else codes.view(torch.uint8) ^ 128
        return Quantized(scheme, codes, scales, self._zeros(f"{name}_zero_point", scheme, scales))

    def _zeros(self, name: str, scheme: Scheme, scales: Tensor) -> Tensor:
        middle = 0 if scheme.is_float else 1 << scheme.bits - 1
        if name not in self.types and not scheme.has_zeros:
            return torch.tensor(middle).expand(scales.shape)
        rows, groups = scales.shape
        if self.types.get(name) == "I32":
            words = self.tensor(name, word_count(rows, scheme.bits), groups, types=("I32",))
            return unpack(words.T, scheme.bits, rows).T
        shape = self.shapes[f"{name.removesuffix('zero_point')}scale"]
        zeros = self.tensor(name, *shape, types=("I8", *FP8_TYPES, *FLOAT_TYPES))
        return zeros.float().view(rows, groups) + middle

    def _scheme(self, weights: dict[str, Any]) -> Scheme:
        kind, bits = weights.get("type", "int"), weights.get("num_bits", 8)
        if kind != "int" and (kind, bits) != ("float", 8):
            raise self.refusal(f"{kind} weights of {bits} bits")
        if weights.get("dynamic"):
            raise self.refusal("dynamic scales for weights")
        match weights.get("strategy") or ("group" if weights.get("group_size") else "tensor"):
            case "tensor":
                rows, group = WHOLE, WHOLE
            case "channel":
                rows, group = 1, WHOLE
            case "group":
                rows, group = 1, group_size(weights["group_size"])
            case "block" if len(weights["block_structure"]) == 2:
                rows, group = weights["block_structure"]
            case other:
                raise self.refusal(f"the strategy {other}")
        return Scheme(bits, group, rows, not weights.get("symmetric", True), kind == "float")
