"""The formats that --quantization rounds weights to. To add one, add its row."""

from typing import NamedTuple

from corelm.configs.errors import StartError


class Quantization(NamedTuple):
    bits: int  # for a weight; its share of the scales must take less than one more
    most_divergence: float  # the KL that `corelm check` allows: several times a sound model's
    rounding: str  # in ops/formats: a function (kernels, matrix, bits, input_sizes) -> Weight


QUANTIZATIONS = {
    "int8": Quantization(8, 0.05, "integer:round_to_integers"),
    "int5": Quantization(5, 0.5, "codebook_rounding:round_to_nearest"),
    "int4": Quantization(4, 1.0, "integer:round_to_integers"),
}

# vLLM's names for others' formats, which only confirm what a checkpoint holds, and what each fits.
CHECKPOINT_METHODS = {
    **dict.fromkeys(("awq", "awq_marlin", "auto_awq", "cpu_awq"), ("awq",)),
    **dict.fromkeys(("gptq", "gptq_marlin", "auto_gptq", "cpu_gptq"), ("gptq",)),
    **dict.fromkeys(("moe_wna16", "ipex"), ("awq", "gptq")),
    **dict.fromkeys(("compressed-tensors", "compressed_tensors"), ("compressed-tensors",)),
    **dict.fromkeys(("fp8", "fbgemm_fp8"), ("fp8",)),
    "gguf": ("gguf",),
    "mxfp4": ("mxfp4",),
}


def asked_rounding(asked: str | None, held: str, kind: str) -> str | None:
    """--quantization may also just name the format that a source holds, or its kind of files."""
    if not asked or asked == kind or held in CHECKPOINT_METHODS.get(asked, (asked,)):
        return None
    if held:
        raise StartError(f"this checkpoint is in {held} already: leave --quantization out")
    if asked not in QUANTIZATIONS:
        raise StartError(
            f"--quantization {asked} is for checkpoints in that format, and this one is not "
            f"quantized: leave it out, or use one of {', '.join(QUANTIZATIONS)}"
        )
    return asked
