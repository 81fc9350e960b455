"""What tells this program and this machine from others, for the keys of cached results."""

import sys
from functools import cache
from importlib.metadata import version
from pathlib import Path

from xxhash import xxh3_128

from corelm.configs.machine import Machine

LIBRARIES = ("torch", "transformers", "tokenizers", "numpy", "gguf")
CODE = [
    f"{folder}/**/*.py" for folder in ("configs", "ops", "model", "server/engine", "server/text")
]
CODE.append("*.so")


@cache
def code_version() -> str:
    """Our version number stays the same between commits, so this reads the code itself.

    Call it early, since an upgrade could replace the files of a program that is running.
    """
    digest = xxh3_128(ascii([*map(version, LIBRARIES)]).encode())
    for root in sorted(map(Path, sys.modules["corelm"].__path__)):
        for path in sorted(path for part in CODE for path in root.glob(part)):
            digest.update(path.read_bytes())
    return digest.hexdigest()


def cpu_features() -> str:
    """As Linux lists them for the first CPU."""
    lines = Machine().read("proc/cpuinfo").splitlines()
    return next((line for line in lines if line.startswith(("flags", "Features"))), "")


def boot_id() -> str:
    """It differs between machines, and changes when this one starts."""
    return Machine().read("proc/sys/kernel/random/boot_id")
