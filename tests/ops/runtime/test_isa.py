"""The choice of an instruction set, and the instructions that each module holds."""

import platform
import re
import subprocess
from importlib.util import find_spec

import pytest
import torch

from corelm import StartError
from corelm.ops.runtime import isa
from corelm.ops.runtime.levels import AVX512, LEVELS


def pretend(monkeypatch, features, built=LEVELS):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: dict.fromkeys(features, True))
    monkeypatch.setattr(isa, "is_built", lambda level: level in built)


@pytest.mark.parametrize(
    ("features", "expected"),
    [
        ((), "portable"),
        (("avx2",), "portable"),
        (("avx2", "fma3"), "avx2"),
        (LEVELS["avx_vnni"], "avx_vnni"),
        ((*LEVELS["avx_vnni"], *LEVELS["avx512_vnni"]), "avx512_vnni"),
        (("avx2", *AVX512), "avx512"),
        (("avx2", *LEVELS["avx512_bf16"]), "avx512_vnni"),
        (("avx2", *LEVELS["avx512_bf16"], "sse4a"), "avx512_bf16"),
        (("avx2", "avx512_bf16", *LEVELS["amx"]), "amx"),
        (("neon", "i8mm"), "neon"),
        (("neon", "dot"), "neon_dotprod"),
        (("neon", "dot", "i8mm"), "neon_i8mm"),
    ],
)
def test_choice_of_level(monkeypatch, features, expected):
    pretend(monkeypatch, features)
    monkeypatch.setattr(isa, "request_amx", lambda: True)
    assert isa.choose_level("auto") == expected


@pytest.mark.skipif(platform.machine() != "x86_64", reason="AMX is x86-64's")
def test_amx_needs_the_systems_permission(monkeypatch):
    has_amx = torch.cpu.get_capabilities()["amx_tile"]
    pretend(monkeypatch, LEVELS["amx"])
    assert isa.choose_level("auto") == ("amx" if has_amx else "avx512_vnni")


def test_a_level_that_the_cpu_lacks_is_refused(monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", dict)
    with pytest.raises(StartError, match="cannot run --isa avx2: use auto, portable"):
        isa.choose_level("avx2")


@pytest.mark.parametrize(
    ("built", "expected"),
    [
        (("portable", "avx2", "amx"), "avx2"),
        (("avx512", "avx512_bf16"), "avx512_bf16"),
    ],
)
def test_on_another_cpu_the_fastest_built_level_serves(monkeypatch, caplog, built, expected):
    pretend(monkeypatch, ("avx2", *LEVELS["avx512_bf16"]), built)
    assert isa.choose_level("auto") == expected
    assert "`make install LEVELS=avx512_vnni`" in caplog.text


@pytest.mark.parametrize(("requested", "built"), [("auto", ["avx512"]), ("avx2", ["portable"])])
def test_a_missing_level_is_refused_with_the_way_to_build_it(monkeypatch, requested, built):
    pretend(monkeypatch, LEVELS["avx2"], built)
    with pytest.raises(
        StartError, match="avx2 kernels are not built: run `make install LEVELS=avx2`"
    ):
        isa.choose_level(requested)


def test_only_a_built_level_is_a_fallback():
    assert all(find_spec(f"corelm._kernels_{lower}") for lower in isa.FALLBACKS.values())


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
    assert isa.is_built(level), "`make test` builds every level"
    path = find_spec(f"corelm._kernels_{level}").origin
    code = subprocess.check_output(["objdump", "-d", "--no-show-raw-insn", path], text=True)
    found = [name for name, pattern in NEW_INSTRUCTIONS.items() if re.search(pattern, code)]
    levels = ["portable", *NEW_INSTRUCTIONS]
    below = levels[1 : levels.index(level) + 1]
    assert found == [name for name in below if (name, level) != ("avx512_bf16", "amx")]


@pytest.mark.skipif(platform.machine() != "x86_64", reason="this is x86-64's level")
def test_the_laptops_level_has_vnni_and_nothing_of_avx512():
    path = find_spec("corelm._kernels_avx_vnni").origin
    code = subprocess.check_output(["objdump", "-d", "--no-show-raw-insn", path], text=True)
    products = re.findall(r"(\S*) ?vpdp(?:bus|wss)d", code)
    assert set(products) == {"{vex}"} and not re.search(NEW_INSTRUCTIONS["avx512"], code)
