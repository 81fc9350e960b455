"""Random blocks of any type, also of those that the gguf package cannot make from a matrix."""

import math

import torch
from gguf import GGML_QUANT_SIZES

from corelm.ops.formats.blocks import Blocks, Type, zero_point_blocks

OWN_TYPES = (4032, 4128, 8032, 8128)
# Where a block has its float16 scales, and their size for weights of about 0.2.
SCALES = {
    Type.Q4_0: {0: 0.04},
    Type.Q4_1: {0: 0.03, 2: 0.1},
    Type.Q5_0: {0: 0.02},
    Type.Q5_1: {0: 0.015, 2: 0.1},
    Type.Q8_0: {0: 3e-3},
    Type.Q4_K: {0: 6e-4, 2: 4e-3},
    Type.Q5_K: {0: 3e-4, 2: 4e-3},
    Type.Q6_K: {208: 1e-4},
    Type.IQ4_NL: {0: 3e-3},
    Type.IQ4_XS: {0: 1.5e-4},
    Type.Q3_K: {108: 4e-3},
}


def block_inputs(kind):
    return kind % 1000 if kind in OWN_TYPES else GGML_QUANT_SIZES[kind][0]


def random_blocks(kind, outputs, inputs, byte=None):
    """With `byte`, all bytes but the scales have that value."""

    def random_bytes(*shape):
        return torch.randint(*(0, 256) if byte is None else (byte, byte + 1), shape).byte()

    count = math.ceil(inputs / block_inputs(kind))
    if kind in OWN_TYPES:
        bits, group = divmod(kind, 1000)
        codes, zeros = random_bytes(outputs, inputs), torch.randint(256, (outputs, count))
        scales = (torch.randn(outputs, count) / 2**bits).half()
        return zero_point_blocks(codes >> 8 - bits, scales, zeros >> 8 - bits, bits, group)
    data = random_bytes(outputs, count, GGML_QUANT_SIZES[kind][1])
    if kind == Type.MXFP4:
        data[..., 0] = torch.randint(120, 124, (outputs, count))
    for at, size in SCALES.get(kind, {}).items():
        data[..., at : at + 2] = (torch.randn(outputs, count, 1) * size).half().view(torch.uint8)
    return Blocks(kind, data.flatten(1))
