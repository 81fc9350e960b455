"""The keys of --compilation-config."""

from collections.abc import Mapping
from typing import Any

from corelm.configs.errors import StartError


def check_compilation_config(given: Mapping[str, Any]) -> None:
    if unknown := sorted(given.keys() - {"custom_ops", "mode"}):
        raise StartError(
            f"--compilation-config: {unknown[0]} is not implemented, only custom_ops and mode"
        )
    entries = given.get("custom_ops", [])
    if not isinstance(entries, list | tuple) or not all(e and isinstance(e, str) for e in entries):
        raise StartError('--compilation-config: custom_ops is a list, as ["none", "+rms_norm"]')
