"""The choice of an instruction set."""

from pathlib import Path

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
    ],
)
def test_choice_of_level(monkeypatch, features, expected):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: dict.fromkeys(features, True))
    assert isa.choose_level("auto") == expected


def test_a_level_that_the_cpu_lacks_is_refused(monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", dict)
    with pytest.raises(StartError, match="cannot run --isa avx2: use auto, portable"):
        isa.choose_level("avx2")


def test_the_build_does_not_depend_on_the_cpu_that_builds():
    assert "native" not in Path("CMakeLists.txt").read_text()
