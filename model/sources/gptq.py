"""GPTQ checkpoints, as AutoGPTQ and GPTQModel write them."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from corelm.model.sources.files import ModelFiles
from corelm.model.sources.prequantized import (
    PrequantizedSource,
    Quantized,
    Scheme,
    group_size,
    unpack,
    word_count,
)
from corelm.model.sources.safetensors import INDEX, SINGLE, stated_quantization

ONES = {4: 0x11111111, 8: 0x01010101}  # a word with 1 in each field
OLD_NAME = "gptq_model*.safetensors"


class GPTQSource(PrequantizedSource):
    """A word of `qweight` holds an output's codes for successive inputs.

    With desc_act, `g_idx` scatters the inputs of each group.
    """

    quantization = "gptq"
    weight_files = [*PrequantizedSource.weight_files, OLD_NAME]
    code_keys = ("qweight",)

    @staticmethod
    def claims(files: ModelFiles) -> bool:
        return stated_quantization(files).get("quant_method") == "gptq"

    def read_schemes(self, stated: dict[str, Any]) -> Iterator[Scheme]:
        packing = str(stated.get("checkpoint_format") or stated.get("format") or "gptq").lower()
        if packing not in ("gptq", "gptq_v2") or stated.get("is_marlin_format"):
            raise self.refusal(f"the packing {'marlin' if packing == 'gptq' else packing}")
        self._zeros_are_lowered = packing == "gptq"
        yield from gptqmodel_schemes(self, stated)

    def weight_paths(self) -> list[Path]:
        is_usual = any((self.folder / name).exists() for name in (SINGLE, INDEX))
        old = [*self.folder.glob(OLD_NAME)]
        return old if len(old) == 1 and not is_usual else super().weight_paths()

    def read_quantized(self, module: str, outputs: int, inputs: int) -> Quantized:
        words = self.shape_of(f"{module}.qweight")[:1]
        schemes = [own for own in self.schemes if (word_count(inputs, own.bits),) == words]
        name = f"{module}.scales"
        scheme = self.scheme_of(name, self.shape_of(name)[::-1], (outputs, inputs), schemes)
        bits, groups = scheme.bits, scheme.scales_shape(outputs, inputs)[1]
        codes = self.tensor(f"{module}.qweight", *words, outputs, types=("I32",))
        zeros = self.tensor(f"{module}.qzeros", groups, word_count(outputs, bits), types=("I32",))
        if self._zeros_are_lowered:  # as whole words, so a zero of 0 has borrowed from the next
            zeros = (zeros.long() + ONES[bits]).to(torch.int32)
        scales = self.tensor(name, groups, outputs)
        return Quantized(
            scheme, unpack(codes.T, bits, inputs), scales.T, unpack(zeros, bits, outputs).T
        )

    def refuse_leftovers(self) -> None:
        """AutoGPTQ gives a bias of zeros to projections that have none."""
        biases = [name for name in self._unread if name.endswith(".bias")]
        self._unread -= {n for n in biases if not self.read_tensor(self.paths[n], n).any()}
        self.close()
        super().refuse_leftovers()


def gptqmodel_schemes(source: PrequantizedSource, stated: dict[str, Any]) -> Iterator[Scheme]:
    """GPTQModel, which writes AWQ too, lets `dynamic` give some modules other bits and groups."""
    for key in ("rotation", "adapter"):
        if stated.get(key):
            raise source.refusal(f"the option {key}")
    if stated.get("pack_dtype", "int32") != "int32":
        raise source.refusal(f"pack_dtype {stated['pack_dtype']}")
    for changes in (None, *(stated.get("dynamic") or {}).values()):
        own = stated | (changes or {})
        yield Scheme(own["bits"], group_size(own.get("group_size", 128)))
