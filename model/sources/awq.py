"""AWQ checkpoints, as AutoAWQ writes them for its GEMM kernel."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from corelm.model.sources.files import ModelFiles
from corelm.model.sources.gptq import gptqmodel_schemes
from corelm.model.sources.prequantized import (
    PrequantizedSource,
    Quantized,
    Scheme,
    unpack,
    word_count,
)
from corelm.model.sources.safetensors import stated_quantization

NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # where a word has each of its eight outputs
OLD_KEYS = {"w_bit": "bits", "q_group_size": "group_size"}


class AWQSource(PrequantizedSource):
    """A word of `qweight` holds an input's codes for eight outputs."""

    quantization = "awq"
    code_keys = ("qweight",)

    @staticmethod
    def claims(files: ModelFiles) -> bool:
        return stated_quantization(files).get("quant_method") == "awq"

    def read_schemes(self, stated: dict[str, Any]) -> Iterator[Scheme]:
        for key in ("version", "format", "checkpoint_format"):
            if (packing := str(stated.get(key) or "gemm").lower()) != "gemm":
                raise self.refusal(f"the packing {packing}")
        if stated.get("backend") == "llm-awq":
            raise self.refusal("the packing llm-awq")
        if not stated.get("zero_point", True):
            raise self.refusal("zero_point false")
        for scheme in gptqmodel_schemes(self, {OLD_KEYS.get(k, k): v for k, v in stated.items()}):
            if scheme.bits != 4:
                raise self.refusal(f"{scheme.bits} bits")
            yield scheme

    def read_quantized(self, module: str, outputs: int, inputs: int) -> Quantized:
        name = f"{module}.scales"
        scheme = self.scheme_of(name, self.shape_of(name)[::-1], (outputs, inputs), self.schemes)
        groups = scheme.scales_shape(outputs, inputs)[1]
        codes = self._by_output(f"{module}.qweight", inputs, outputs)
        zeros = self._by_output(f"{module}.qzeros", groups, outputs)
        return Quantized(scheme, codes, self.tensor(name, groups, outputs).T, zeros)

    def _by_output(self, name: str, columns: int, outputs: int) -> Tensor:
        words = self.tensor(name, columns, word_count(outputs, 4), types=("I32",))
        nibbles = unpack(words.T, 4, 8 * columns).unflatten(1, (columns, 8))
        return nibbles.transpose(1, 2)[:, NIBBLES].reshape(-1, columns)[:outputs]
