"""The instruction sets of the kernels. The build reads this file too, so it imports no package."""

from collections.abc import Mapping

AVX512 = ("fma3", "avx512_f", "avx512_bw", "avx512_dq", "avx512_vl")
# Slowest first, each with the CPU features that it needs, by torch's names.
LEVELS = {
    "portable": (),
    "avx2": ("avx2", "fma3"),
    "avx_vnni": ("avx2", "fma3", "avx_vnni"),
    "avx512": AVX512,
    "avx512_vnni": (*AVX512, "avx512_vnni"),
    "avx512_bf16": (*AVX512, "avx512_vnni", "avx512_bf16"),
    "amx": (*AVX512, "avx512_vnni", "amx_tile", "amx_int8", "amx_bf16"),
    "neon": ("neon",),
    "neon_dotprod": ("neon", "dot"),
    "neon_i8mm": ("neon", "dot", "i8mm"),
}
# These have run on one CPU or none. If one fails the check at start, the level below serves.
LEVEL_BELOW = {
    "avx_vnni": "avx2",
    "amx": "avx512_vnni",
    "neon_i8mm": "neon_dotprod",
    "neon_dotprod": "neon",
    "neon": "portable",
}


def supported_levels(features: Mapping[str, object]) -> list[str]:
    """Those that a CPU with these features can run, fastest last."""
    levels = [level for level, needs in LEVELS.items() if all(map(features.get, needs))]
    # Intel's bfloat16 dot product is no faster than its float32 one. Only AMD has SSE4a.
    if "avx512_bf16" in levels and not features.get("sse4a"):
        levels.remove("avx512_bf16")
        levels.insert(levels.index("avx512_vnni"), "avx512_bf16")
    return levels
