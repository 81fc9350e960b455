"""What `make install` leaves out: other CPUs' levels, and bytecode that no start needs."""

import subprocess
import sys
from pathlib import Path

import pytest

from corelm.ops.runtime.isa import choose_level
from scripts.compile_bytecode import NOT_IMPORTED
from scripts.native_levels import native_levels

SKYLAKE = "fma avx2 avx512f avx512dq avx512bw avx512vl"


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("sse2 avx", "portable"),
        ("fma avx2 sse4a", "avx2"),
        ("fma avx2 avx_vnni", "avx_vnni avx2"),
        (SKYLAKE, "avx512"),
        (f"{SKYLAKE} avx512_vnni avx512_bf16", "avx512_vnni"),
        (f"{SKYLAKE} avx512_vnni avx512_bf16 sse4a", "avx512_bf16"),
        (f"{SKYLAKE} avx512_vnni avx512_bf16 amx_bf16 amx_tile amx_int8", "amx avx512_vnni"),
        ("fp asimd", "neon portable"),
        ("fp asimd asimddp i8mm", "neon_i8mm neon_dotprod neon portable"),
    ],
)
def test_the_levels_for_a_cpu(flags, expected):
    assert native_levels(f"processor\t: 0\nflags\t\t: {flags}\n") == expected.split()


def test_the_build_and_the_start_agree_on_this_cpu():
    assert choose_level("auto") in native_levels(Path("/proc/cpuinfo").read_text())


PROGRAM = """
import sys
import corelm.server.api.server
from corelm import LLM
LLM(sys.argv[1], enforce_eager=True).chat([{"role": "user", "content": "Hi"}])
print(*(vars(module).get("__file__") for module in list(sys.modules.values())), sep="\\n")
"""


def test_what_a_start_imports_gets_bytecode(tiny):
    files = subprocess.check_output([sys.executable, "-c", PROGRAM, tiny], text=True)
    installed = [file.partition("/site-packages/")[2] for file in files.splitlines()]
    assert "torch/__init__.py" in installed
    assert list(filter(NOT_IMPORTED.match, installed)) == []
