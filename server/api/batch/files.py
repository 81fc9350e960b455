"""Reads a batch's requests a line at a time, and appends its results so that a rerun can go on."""

import codecs
import fcntl
import hashlib
import json
import re
from array import array
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from corelm.configs.errors import StartError
from corelm.server.schema import Json

MOST_LINE_BYTES = 17 << 20  # a little more than the largest body
RESULT_START = b'{"id": "batch_req_'
RESULT = re.compile(re.escape(RESULT_START) + rb'([0-9a-f]{16})"')


class Line(NamedTuple):
    number: int
    text: bytes  # cut short if it is too long

    @property
    def key(self) -> str:
        """A result's id holds it, so a rerun knows the line even if others were added."""
        return hashlib.blake2b(self.text, digest_size=8).hexdigest()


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


class ResultFile:
    def __init__(self, path: Path) -> None:
        self.path = path

    def __enter__(self) -> Self:
        self._file = self.path.open("a+b")
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise StartError(f"another run is writing to {self.path}: name another file") from error
        self._file.seek(0)
        keys, end = array("Q"), 0
        for text in self._file:
            if not text.endswith(b"\n") and RESULT_START.startswith(text[: len(RESULT_START)]):
                self._file.truncate(end)  # a run was killed in the middle of this line
            elif found := RESULT.match(text):
                keys.append(int(found[1], 16))
            elif text.strip():
                raise StartError(f"{self.path} holds something other than results: name a new file")
            end += len(text)
        self._keys, self.earlier = np.sort(np.array(keys, np.uint64)), len(keys)
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def unanswered(self, lines: Iterable[Line]) -> Iterator[Line]:
        """Each earlier result stands for one line, so a repeated line gets as many results."""
        used = np.zeros(len(self._keys) + 1, np.int32)  # counted at the first of equal keys
        for line in lines:
            key = np.uint64(int(line.key, 16))
            first = self._keys.searchsorted(key)
            if key in self._keys[first + used[first] :][:1]:
                used[first] += 1
            else:
                yield line

    def add(self, line: Line, result: Json) -> None:
        self._file.write(json.dumps({"id": f"batch_req_{line.key}"} | result).encode() + b"\n")
        self._file.flush()
