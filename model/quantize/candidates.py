"""Keeps each matrix on disk in two widths, until it is known which ones get the wider."""

from pathlib import Path

from safetensors.torch import load_file, save_file

from corelm.ops.formats.codebook import CodebookWeight, Codes
from corelm.ops.formats.integer import Bytes, IntegerWeight
from corelm.ops.formats.weight import Weight
from corelm.ops.layer import Layer
from corelm.ops.linear import Linear


class Candidates:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def add(self, op: Linear, bits: int, codes: Codes | Bytes) -> None:
        tensors = {key: tensor.contiguous() for key, tensor in codes._asdict().items()}
        save_file(tensors, self.folder / f"{op.path}.{bits}")

    def get(self, op: Linear, bits: int) -> Codes | Bytes:
        return (Bytes if bits == 8 else Codes)(**load_file(self.folder / f"{op.path}.{bits}"))

    def weight(self, op: Linear, bits: int) -> Weight:
        codes = self.get(op, bits)
        if isinstance(codes, Bytes):
            return IntegerWeight.from_bytes(op.kernels, codes)
        return CodebookWeight(codes)


def quantized_linears(*layers: Layer) -> list[Linear]:
    ops = (op for layer in layers for op in layer.walk())
    return [op for op in ops if isinstance(op, Linear) and op.may_be_quantized]
