"""The rotation and scaling of all quantization. csrc/quantized/rounding.h has the same bits."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from corelm.configs.errors import StartError
from corelm.ops.formats.weight import Weight, slices

ROTATION = 64
CHUNK = 256  # inputs that share a scale
LEAST_SIZE = 1e-18  # stands in for a size of zero, so that dividing by it is safe


def rotate(x: Tensor) -> Tensor:
    """The Hadamard transform of each 64 features, zero padded. It multiplies dot products by 64."""
    x = pad(x, (0, -x.shape[-1] % ROTATION))
    for gap in (1, 2, 4, 8, 16, 32):
        a, b = x.unflatten(-1, (x.shape[-1] // (2 * gap), 2, gap)).unbind(-2)
        x = torch.stack([a + b, a - b], dim=-2).flatten(-3)
    return x


HADAMARD = rotate(torch.eye(ROTATION))


def times_scales(x: Tensor, scales: Tensor) -> Tensor:
    """x is [..., padded], with a scale for each chunk."""
    blocks = x.unflatten(-1, (-1, ROTATION))
    scales = scales.repeat_interleave(CHUNK // ROTATION, -1)[..., : blocks.shape[-2], None]
    return (blocks * scales).flatten(-2)


def restore_rows(levels: Tensor, scales: Tensor, balance: Tensor) -> Tensor:
    """The rows of the weight that these rotated levels stand for."""
    # Sums of small numbers with few bits are exact, so their order cannot matter.
    unrotated = (levels.unflatten(1, (-1, ROTATION)) @ HADAMARD).flatten(1)
    return times_scales(unrotated, scales)[:, : len(balance)] * balance


def input_parts(outputs: int, inputs: int) -> list[slice]:
    """The runs of chunks that kernels sum separately: InputParts in csrc/matmul/row_blocks.h."""
    chunks = math.ceil(inputs / CHUNK)
    count = min(max(1, chunks // 2), math.ceil(64 / math.ceil(outputs / 32)))
    return [slice(chunks * part // count, chunks * (part + 1) // count) for part in range(count)]


def mixed_signs(count: int) -> Tensor:
    """Fixed random signs. Without them, `rotate` gathers what features share into one outlier."""
    return torch.randint(2, (count,), generator=torch.Generator().manual_seed(0)) * 2.0 - 1


def to_steps(x: Tensor, most: int, bound_pairs: bool = False) -> tuple[Tensor, Tensor]:
    """Whole numbers up to `most`, and each row's step: NaN unless the row is finite."""
    sizes = torch.cat([x, x[..., 0::2] + x[..., 1::2]], dim=-1) if bound_pairs else x
    largest = sizes.abs().amax(dim=-1, keepdim=True)
    step = largest / torch.tensor([most]) + 1e-30
    return (x * step.reciprocal()).round(), step + largest * 0


def balance(x_sizes: Tensor, w_sizes: Tensor, power: float = 0.5) -> Tensor:
    """Factors f for which (x * f) . (w / f) loses least to rounding, given each feature's size.

    Both sides come out the same however a checkpoint has shared a feature's scale between them.
    The floor is for features that turn out larger than their estimate.
    At a `power` of 0.5 both sides are equally uneven, and at 0 the weights are even.
    """
    share = (x_sizes * w_sizes).numpy()
    share = share + 0.05 * share.mean(axis=-1, keepdims=True) + LEAST_SIZE**2
    return (w_sizes / torch.from_numpy(share) ** power).clamp(min=LEAST_SIZE)


def check_rounding(
    rounded: Weight, weight: Tensor, factors: Tensor, most_error: float, centre: Tensor | float = 0
) -> None:
    """An op's native form would repeat a fault of the quantizer's kernels, so a few rows are
    compared here. `most_error` is a share of a row's length."""
    ids = torch.linspace(0, len(weight) - 1, 12).int()
    errors = ((rounded.rows(ids) - weight[ids]) / factors).norm(dim=1)
    if (errors > most_error * ((weight[ids] - centre) / factors).norm(dim=1) + 1e-20).any():
        raise StartError(
            "rounding a weight went wrong: try --isa portable, or leave "
            "--quantization out. Please report this, with your CPU and model."
        )


def weight_balance(
    weight: Tensor, input_sizes: Tensor | None, centre: Tensor | None = None, power: float = 0.5
) -> Tensor:
    """`balance` for the product with `weight - centre`, with fixed random signs."""
    inputs = weight.shape[1]
    input_sizes = torch.ones(inputs) if input_sizes is None else input_sizes
    weight_sizes = column_sizes(
        weight, torch.zeros(inputs) if centre is None else centre, input_sizes
    )
    return balance(input_sizes, weight_sizes, power) * mixed_signs(inputs)


# These sums are numpy's, whose bits do not depend on the number of threads.
def output_sizes(weight: Tensor, input_sizes: Tensor) -> Tensor:
    """The typical size of each of a linear layer's outputs, were its inputs independent."""
    powers = input_sizes.square().numpy()
    parts = [np.einsum("ij,j->i", rows.float().square(), powers) for rows in slices(weight)]
    return torch.from_numpy(np.concatenate(parts)).sqrt()


def column_sizes(weight: Tensor, centre: Tensor, input_sizes: Tensor) -> Tensor:
    """The typical size of each column, once every output has been brought to the same size."""
    powers, total = input_sizes.square().numpy(), np.zeros(len(input_sizes), np.float32)
    for rows in slices(weight):
        squares = (rows - centre).square_().numpy()
        total += np.einsum("ij,i->j", squares, 1 / (np.einsum("ij,j->i", squares, powers) + 1e-30))
    return torch.from_numpy(total / len(weight)).sqrt()
