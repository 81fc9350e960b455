"""gpt-oss as it is published: its experts in MXFP4, and all else in bfloat16."""

from typing import Any

import torch
from torch import Tensor

from corelm.configs.errors import StartError
from corelm.model.sources.base import Matrix
from corelm.model.sources.experts import gates_first
from corelm.model.sources.files import ModelFiles
from corelm.model.sources.safetensors import SafetensorsSource, stated_quantization
from corelm.ops.formats.blocks import GROUP, Blocks, BlockWeight, Type

NOT_A_NUMBER = 255  # as a scale


class MXFP4Source(SafetensorsSource):
    """It counts as unquantized, so that --quantization rounds the rest and keeps the experts."""

    kind, suits_transformers = "mxfp4", False
    expert_bits = 4.25

    @staticmethod
    def claims(files: ModelFiles) -> bool:
        return str(stated_quantization(files).get("quant_method")).lower() == "mxfp4"

    def read_quantization(self, stated: dict[str, Any]) -> None:
        if self.config.get("model_type") != "gpt_oss":
            raise StartError("MXFP4 safetensors are implemented only for gpt-oss: use a GGUF file")

    def expert(self, name: str, index: int, shape: tuple[int, ...], kernels: Any) -> list[Matrix]:
        count, width, hidden = shape
        if f"{name}.gate_up_proj_blocks" not in self.types:
            return super().expert(name, index, shape, kernels)
        gate_up = self._blocks(f"{name}.gate_up_proj", index, count, 2 * width, hidden)
        down = self._blocks(f"{name}.down_proj", index, count, hidden, width)
        return [
            BlockWeight([Blocks(Type.MXFP4, gates_first(gate_up))], hidden),
            BlockWeight([Blocks(Type.MXFP4, down)], width),
        ]

    def _blocks(self, name: str, index: int, count: int, outputs: int, inputs: int) -> Tensor:
        """Here a byte holds two neighbours. In GGUF's block it holds inputs i and i + 16."""
        grid = count, outputs, inputs // GROUP
        pairs = self.tensor(f"{name}_blocks", *grid, GROUP // 2, types=("U8",))[index]
        scales = self.tensor(f"{name}_scales", *grid, types=("U8",))[index]
        if inputs % GROUP or (scales == NOT_A_NUMBER).any():
            raise StartError(f"the tensor {name}_scales is not valid MXFP4: fetch it again")
        first, second = pairs.chunk(2, dim=2)
        codes = torch.stack([first & 15 | second << 4, first >> 4 | second & 240], dim=3)
        return torch.cat([scales[..., None], codes.flatten(2)], dim=2).flatten(1)
