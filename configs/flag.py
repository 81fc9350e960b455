"""Declares a setting and its command-line flag in one place."""

from dataclasses import field
from typing import Any


def flag(default: Any, help: str = "", *, secret: bool = False, **options: Any) -> Any:
    """A dataclass field that is also the flag --its-name. A `secret` stays out of the repr.

    server/cli/flags.py derives the flag's syntax from the field's type. `options` are `short`,
    for a second name, and any of argparse's, which replace the derived ones.
    """
    metadata = {"help": help, **options}
    if isinstance(default, dict):
        return field(default_factory=default.copy, metadata=metadata)
    return field(default=default, repr=not secret, metadata=metadata)
