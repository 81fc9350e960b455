"""RoPE in which only a share of the pairs turn. They keep a whole head's frequencies and places."""

from typing import Any

import torch

from corelm.configs.model import Rope


def proportional_rope(settings: dict[str, Any], head_size: int, positions: int) -> Rope:
    frequencies = 1.0 / settings["rope_theta"] ** (
        torch.arange(0, head_size, 2).float() / head_size
    )
    frequencies[int(settings.get("partial_rotary_factor", 1) * head_size // 2) :] = 0
    return Rope(tuple((frequencies / settings.get("factor", 1)).tolist()), 1.0, positions)
