"""How checkpoints name and store the matrices of experts."""

from collections.abc import Callable

from torch import Tensor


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
    tensor: Callable[..., Tensor], name: str, index: int, count: int, width: int, hidden: int
) -> list[Tensor]:
    """The same two, where one tensor holds that matrix of every expert, as in Qwen3.5."""
    return [
        tensor(f"{name}.gate_up_proj", count, 2 * width, hidden)[index].clone(),
        tensor(f"{name}.down_proj", count, hidden, width)[index].clone(),
    ]
