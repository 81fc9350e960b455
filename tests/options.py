"""The test suite's own options."""

import os
import sys
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

import pytest
import torch
from hypothesis import settings

from corelm.ops.runtime import memory
from corelm.ops.runtime.isa import available_levels, is_built
from tests.emulated.module import emulated_module


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="run long tests, and random ones for long")
    parser.addoption("--kernels", type=Path, help="test the kernel modules in this folder")
    parser.addoption("--emulate", type=Path, nargs="+", help="test these programs' kernels instead")


def pytest_configure(config):
    os.environ["CORELM_CACHE_DIR"] = "none"  # tests plant faults, which its keys cannot see
    config.addinivalue_line("markers", "long: runs only with --long")
    examples = 2000 if config.option.long else 100
    settings.register_profile(
        "seeded", derandomize=True, deadline=None, database=None, max_examples=examples
    )
    settings.load_profile("seeded")
    config.levels = list(filter(is_built, available_levels()))
    if programs := config.option.emulate:
        config.levels = [program.name for program in programs]
        sys.modules.update({f"corelm._kernels_{p.name}": emulated_module(p) for p in programs})
    if folder := config.option.kernels:
        config.levels = [level for level in available_levels() if load_level(folder, level)]
        assert config.levels, f"{folder} has no kernels for this CPU"
        # A sanitizer watches only the heap.
        memory.reserve = lambda size, huge_bytes=0: torch.zeros(size, dtype=torch.uint8)


def load_level(folder, level):
    for path in folder.glob(f"_kernels_{level}.*so"):
        spec = spec_from_file_location(f"corelm._kernels_{level}", path)
        sys.modules[spec.name] = module_from_spec(spec)
        spec.loader.exec_module(sys.modules[spec.name])
        return True
    return False


def pytest_generate_tests(metafunc):
    if "isa" in metafunc.fixturenames:
        metafunc.parametrize("isa", metafunc.config.levels)


def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("long") and not config.option.long:
            item.add_marker(pytest.mark.skip(reason="needs --long"))


@pytest.fixture(scope="session")
def is_long(pytestconfig):
    return pytestconfig.option.long


@pytest.fixture(autouse=True)
def seeded_and_threaded():
    torch.manual_seed(0)
    torch.set_num_threads(2)
