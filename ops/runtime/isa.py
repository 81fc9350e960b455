"""The instruction sets that the kernels are built for, and the choice among them."""

import ctypes
import logging

import torch

from corelm.configs.errors import StartError

logger = logging.getLogger(__name__)

AVX512 = ("fma3", "avx512_f", "avx512_bw", "avx512_dq", "avx512_vl")
# Slowest first, each with the CPU features that it needs.
LEVELS = {
    "portable": (),
    "avx2": ("avx2", "fma3"),
    "avx512": AVX512,
    "avx512_vnni": (*AVX512, "avx512_vnni"),
    "avx512_bf16": (*AVX512, "avx512_vnni", "avx512_bf16"),
    "amx": (*AVX512, "avx512_vnni", "amx_tile", "amx_int8", "amx_bf16"),
    "neon": ("neon",),
    "neon_dotprod": ("neon", "dot"),
    "neon_i8mm": ("neon", "dot", "i8mm"),
}
# These have run on one CPU or none. If one fails the check at start, the level below serves.
FALLBACKS = {
    "amx": "avx512_vnni",
    "neon_i8mm": "neon_dotprod",
    "neon_dotprod": "neon",
    "neon": "portable",
}
ARCH_PRCTL, REQUEST_PERMISSION, TILE_DATA = 158, 0x1023, 18  # Linux's numbers on x86-64


def available_levels() -> list[str]:
    features = torch.cpu.get_capabilities()
    levels = [level for level, needs in LEVELS.items() if all(map(features.get, needs))]
    if "amx" in levels and not request_amx():
        logger.warning("The system does not let this process use AMX, so it runs without.")
        levels.remove("amx")
    return levels


def request_amx() -> bool:
    """Without the kernel's permission, the first tile instruction would end the process."""
    numbers = map(ctypes.c_long, (ARCH_PRCTL, REQUEST_PERMISSION, TILE_DATA))
    return bool(ctypes.CDLL(None).syscall(*numbers) == 0)


def choose_level(requested: str) -> str:
    available = available_levels()
    if requested == "auto":
        # Intel's bfloat16 dot product is no faster than its float32 one. Only AMD has SSE4a.
        slow = () if torch.cpu.get_capabilities().get("sse4a") else ("avx512_bf16",)
        return [level for level in available if level not in slow][-1]
    if requested not in available:
        raise StartError(f"this CPU cannot run --isa {requested}: use auto, {', '.join(available)}")
    return requested
