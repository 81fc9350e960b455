"""The instruction sets that the kernels are built for, and the choice among them."""

import torch

from corelm.configs.errors import StartError

AVX512 = ("fma3", "avx512_f", "avx512_bw", "avx512_dq", "avx512_vl")
# Slowest first, each with the CPU features that it needs.
LEVELS = {
    "portable": (),
    "avx2": ("avx2", "fma3"),
    "avx512": AVX512,
    "avx512_vnni": (*AVX512, "avx512_vnni"),
    "avx512_bf16": (*AVX512, "avx512_vnni", "avx512_bf16"),
}


def available_levels() -> list[str]:
    features = torch.cpu.get_capabilities()
    return [level for level, needs in LEVELS.items() if all(map(features.get, needs))]


def choose_level(requested: str) -> str:
    available = available_levels()
    if requested == "auto":
        # Intel's bfloat16 dot product is no faster than its float32 one. Only AMD has SSE4a.
        slow = () if torch.cpu.get_capabilities().get("sse4a") else ("avx512_bf16",)
        return [level for level in available if level not in slow][-1]
    if requested not in available:
        raise StartError(f"this CPU cannot run --isa {requested}: use auto, {', '.join(available)}")
    return requested
