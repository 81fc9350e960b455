"""Parsers for the values of flags. Each takes the text as it was typed."""

import argparse
import json
import re
from decimal import Decimal
from pathlib import Path
from typing import Any


def size(text: str) -> int:
    """4k is 4000 and 4K is 4096; m, g and t likewise."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?)([kmgtKMGT]?)", text.strip())
    if match:
        number, unit = match.groups()
        value = Decimal(number) * (1000 if unit.islower() else 1024) ** " kmgt".find(unit.lower())
        if value == int(value):
            return int(value)
    raise argparse.ArgumentTypeError(f"write {text!r} as a whole number, such as 4096, 4K or 1.5k")


def length(text: str) -> int | None:
    return None if text.lower() in ("auto", "-1") else size(text)


def name_or_none(text: str) -> str | None:
    return None if text.lower() == "none" else text.lower()


def json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError("expected a JSON object")
    return value


def name_list(text: str) -> list[str]:
    names = json.loads(text) if text.lstrip().startswith("[") else text.split(",")
    return [str(name).strip() for name in names]


def template_text(text: str) -> str:
    try:
        return text if "{%" in text or "{{" in text else Path(text).read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise argparse.ArgumentTypeError(f"cannot read {text}: {error}") from error
