"""FP8 checkpoints, with a scale for each matrix, row or block."""

from collections.abc import Iterator
from typing import Any

import torch

from corelm.model.sources.files import ModelFiles
from corelm.model.sources.prequantized import (
    FP8_TYPES,
    WHOLE,
    PrequantizedSource,
    Quantized,
    Scheme,
)
from corelm.model.sources.safetensors import stated_quantization


class FP8Source(PrequantizedSource):
    quantization = "fp8"

    @staticmethod
    def claims(files: ModelFiles) -> bool:
        return stated_quantization(files).get("quant_method") in ("fp8", "fbgemm_fp8")

    def read_schemes(self, stated: dict[str, Any]) -> Iterator[Scheme]:
        if "weight_scale_method" in stated:  # the same names, but its scales divide
            raise self.refusal("GPTQModel's scales (weight_scale_method)")
        yield from (Scheme(8, WHOLE, rows, is_float=True) for rows in (1, WHOLE))
        match stated.get("weight_block_size"):
            case [rows, group]:
                yield Scheme(8, group, rows, is_float=True)
            case other if other:
                raise self.refusal(f"weight_block_size {other}")

    def read_quantized(self, module: str, outputs: int, inputs: int) -> Quantized:
        """Despite its name, `weight_scale_inv` multiplies the codes too."""
        name = f"{module}.weight_scale"
        name = f"{name}_inv" if f"{name}_inv" in self.types else name
        scheme, scales = self.read_scales(name, (outputs, inputs), self.schemes)
        codes = self.tensor(f"{module}.weight", outputs, inputs, types=FP8_TYPES)
        return Quantized(scheme, codes, scales, torch.zeros_like(scales))
