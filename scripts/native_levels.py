"""Prints the level that a start would choose on this CPU, then the levels that it falls back on.

The kernels compile while torch is still being installed, so this asks Linux for the CPU's features.
"""

from pathlib import Path
from runpy import run_path

TABLES = run_path(str(Path(__file__).parents[1] / "ops/runtime/levels.py"))
TORCH_NAMES = {
    "fma": "fma3",
    "avx512f": "avx512_f",
    "avx512bw": "avx512_bw",
    "avx512dq": "avx512_dq",
    "avx512vl": "avx512_vl",
    "asimd": "neon",
    "asimddp": "dot",
}


def native_levels(cpuinfo: str) -> list[str]:
    features = {TORCH_NAMES.get(word, word): True for word in cpuinfo.split()}
    levels: list[str] = TABLES["supported_levels"](features)[-1:]
    while lower := TABLES["LEVEL_BELOW"].get(levels[-1]):
        levels.append(lower)
    return levels


if __name__ == "__main__":
    print(*native_levels(Path("/proc/cpuinfo").read_text()))
