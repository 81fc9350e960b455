"""Reads a batch's requests, a line at a time."""

import codecs
import hashlib
import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from corelm.configs.errors import StartError
from corelm.server.schema import Json

MOST_LINE_BYTES = 17 << 20  # a little more than the largest body


class Line(NamedTuple):
    number: int
    text: bytes  # cut short if it is too long

    @property
    def key(self) -> str:
        """A result's id holds it, so a rerun knows the line even if others were added."""
        return hashlib.blake2b(self.text, digest_size=8).hexdigest()

    def parse(self) -> Json:
        """Raises ValueError or RecursionError."""
        if len(self.text) >= MOST_LINE_BYTES:
            raise ValueError(f"a line has under {MOST_LINE_BYTES} bytes: send less")
        try:
            request = json.loads(self.text, parse_constant=str)
        except json.JSONDecodeError as error:  # its own message would name line 1
            raise ValueError(f"not valid JSON at column {error.colno}: {error.msg}") from error
        if not isinstance(request, dict):
            raise ValueError("each line is one JSON object")
        return {key.lower().replace("-", "_"): value for key, value in request.items()}


def read_lines(path: Path) -> Iterator[Line]:
    with path.open("rb") as file:
        if file.peek().startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            raise StartError(f"{path} is in UTF-16: save it as UTF-8")
        for number, text in enumerate(iter(lambda: file.readline(MOST_LINE_BYTES), b""), 1):
            rest = text
            while rest and not rest.endswith(b"\n"):
                rest = file.readline(MOST_LINE_BYTES)
            if text := text.removeprefix(codecs.BOM_UTF8).strip():
                yield Line(number, text)


def fault_of_whole_file(path: Path) -> str | None:
    """What is wrong with it that no single line's result could tell."""
    first = next(read_lines(path), None)
    if first and (first.text.startswith(b"[") or first.text == b"{"):
        form = "spreads a request over lines" if first.text == b"{" else "is a JSON array"
        return f"{path} {form}: write one JSON object on each line, with no commas between them"
    numbers: dict[str, int] = {}
    for line in read_lines(path):
        with suppress(ValueError, RecursionError, KeyError):
            name = json.dumps(line.parse()["custom_id"], ensure_ascii=False)
            if (earlier := numbers.setdefault(name, line.number)) != line.number:
                return (
                    f"lines {earlier} and {line.number} of {path} have the same custom_id, "
                    f"{name[:100]}: give each its own, as results are matched by it"
                )
    if first and not numbers:
        return f"no line of {path} is a JSON object with a custom_id, a url and a body"
    return None
