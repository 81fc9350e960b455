"""How checkpoints name and store the matrices of experts."""

import re
from typing import Any

import torch
from torch import Tensor

OTHER_NAMES = {  # of Granite, and of LFM
    r"(?<=block_sparse_moe\.)input_linear\.weight$": "experts.gate_up_proj",
    r"(?<=block_sparse_moe\.)output_linear\.weight$": "experts.down_proj",
    r"(?<=block_sparse_moe\.router\.)layer\.": "",
    r"(\.experts\.\d+)\.w1\.": r"\1.gate_proj.",
    r"(\.experts\.\d+)\.w2\.": r"\1.down_proj.",
    r"(\.experts\.\d+)\.w3\.": r"\1.up_proj.",
    r"(?<=\.self_attn\.)gate_proj\.": "g_proj.",
}


def expert_shapes(
    name: str, index: int, width: int, hidden: int
) -> tuple[dict[str, tuple[int, ...]], dict[str, tuple[int, ...]]]:
    """Of its gate and up projections, and of its down projection."""
    own = f"{name}.{index}"
    return (
        {f"{own}.gate_proj.weight": (width, hidden), f"{own}.up_proj.weight": (width, hidden)},
        {f"{own}.down_proj.weight": (hidden, width)},
    )


def stacked_expert(
    source: Any, name: str, index: int, count: int, width: int, hidden: int
) -> list[Tensor]:
    """The same two, where one tensor holds that matrix of every expert, as in Qwen3.5."""
    if f"{name}.gate_up_proj_bias" in source.types:  # gpt-oss's are transposed too
        gate_up = source.tensor(f"{name}.gate_up_proj", count, hidden, 2 * width)[index].T
        down = source.tensor(f"{name}.down_proj", count, width, hidden)[index].T
        return [gates_first(gate_up), down.contiguous()]
    return [
        source.tensor(f"{name}.gate_up_proj", count, 2 * width, hidden)[index].clone(),
        source.tensor(f"{name}.down_proj", count, hidden, width)[index].clone(),
    ]


def gates_first(rows: Tensor) -> Tensor:
    """gpt-oss stores the rows of its gate and up projections in turns."""
    return torch.cat([rows[0::2], rows[1::2]])


def usual_name(name: str) -> str:
    for own, usual in OTHER_NAMES.items():
        name = re.sub(own, usual, name)
    return name
