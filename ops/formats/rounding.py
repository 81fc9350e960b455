"""The rotation and scaling of all quantization. csrc/quantized/rounding.h has the same bits."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from corelm.ops.formats.plain import slices

ROTATION = 64
LEAST_SIZE = 1e-18  # stands in for a size of zero, so that dividing by it is safe


def rotate(x: Tensor) -> Tensor:
    """The Hadamard transform of each 64 features, zero padded. It multiplies dot products by 64."""
    x = pad(x, (0, -x.shape[-1] % ROTATION))
    for gap in (1, 2, 4, 8, 16, 32):
        a, b = x.unflatten(-1, (x.shape[-1] // (2 * gap), 2, gap)).unbind(-2)
        x = torch.stack([a + b, a - b], dim=-2).flatten(-3)
    return x


def mixed_signs(count: int) -> Tensor:
    """Fixed random signs. Without them, `rotate` gathers what features share into one outlier."""
    return torch.randint(2, (count,), generator=torch.Generator().manual_seed(0)) * 2.0 - 1


def to_steps(x: Tensor, most: int, bound_pairs: bool = False) -> tuple[Tensor, Tensor]:
    """Whole numbers up to `most`, and each row's step: NaN unless the row is finite."""
    sizes = torch.cat([x, x[..., 0::2] + x[..., 1::2]], dim=-1) if bound_pairs else x
    largest = sizes.abs().amax(dim=-1, keepdim=True)
    step = largest / torch.tensor([most]) + 1e-30
    return (x * step.reciprocal()).round(), step + largest * 0


def balance(x_sizes: Tensor, w_sizes: Tensor) -> Tensor:
    """Factors f for which (x * f) . (w / f) loses least to rounding, given each feature's size.

    Both sides come out the same however a checkpoint has shared a feature's scale between them.
    The floor is for features that turn out larger than their estimate.
    """
    share = (x_sizes * w_sizes).numpy()
    share = share + 0.05 * share.mean(axis=-1, keepdims=True) + LEAST_SIZE**2
    return (w_sizes / torch.from_numpy(share).sqrt()).clamp(min=LEAST_SIZE)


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
