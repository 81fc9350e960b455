"""The choice of an instruction set, and the instructions that each module holds."""

import platform
import re
import subprocess
from importlib.util import find_spec

import pytest
import torch

from corelm import StartError
from corelm.ops.runtime import isa


@pytest.mark.parametrize(
    ("features", "expected"),
    [
        ((), "portable"),
        (("avx2",), "portable"),
        (("avx2", "fma3"), "avx2"),
        (("avx2", *isa.AVX512), "avx512"),
        (("avx2", *isa.LEVELS["avx512_bf16"]), "avx512_vnni"),
        (("avx2", *isa.LEVELS["avx512_bf16"], "sse4a"), "avx512_bf16"),
        (("avx2", "avx512_bf16", *isa.LEVELS["amx"]), "amx"),
        (("neon", "i8mm"), "neon"),
        (("neon", "dot"), "neon_dotprod"),
        (("neon", "dot", "i8mm"), "neon_i8mm"),
    ],
)
def test_choice_of_level(monkeypatch, features, expected):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: dict.fromkeys(features, True))
    monkeypatch.setattr(isa, "request_amx", lambda: True)
    assert isa.choose_level("auto") == expected


@pytest.mark.skipif(platform.machine() != "x86_64", reason="AMX is x86-64's")
def test_amx_needs_the_systems_permission(monkeypatch):
    has_amx = torch.cpu.get_capabilities()["amx_tile"]
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: dict.fromkeys(isa.LEVELS["amx"], 1))
    assert isa.choose_level("auto") == ("amx" if has_amx else "avx512_vnni")


def test_a_level_that_the_cpu_lacks_is_refused(monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", dict)
    with pytest.raises(StartError, match="cannot run --isa avx2: use auto, portable"):
        isa.choose_level("avx2")


# What each level adds to the one before it, as objdump prints it.
NEW_INSTRUCTIONS = {
    "avx2": r"\tv[a-z]",
    "avx512": r"%zmm|%k[0-7]|%[xy]mm(1[6-9]|[23]\d)|\tvpternlog",
    "avx512_vnni": r"\bvpdp(bus|wss)d",
    "avx512_bf16": r"\tv\w*bf16",
    "amx": r"\ttdpb",
}


@pytest.mark.skipif(platform.machine() != "x86_64", reason="these are x86-64's levels")
@pytest.mark.parametrize("level", ["portable", *NEW_INSTRUCTIONS])
def test_a_module_has_the_instructions_of_its_level_and_of_none_above(level):
    path = find_spec(f"corelm._kernels_{level}").origin
    code = subprocess.check_output(["objdump", "-d", "--no-show-raw-insn", path], text=True)
    found = [name for name, pattern in NEW_INSTRUCTIONS.items() if re.search(pattern, code)]
    levels = ["portable", *NEW_INSTRUCTIONS]
    below = levels[1 : levels.index(level) + 1]
    assert found == [name for name in below if (name, level) != ("avx512_bf16", "amx")]
