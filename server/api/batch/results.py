"""Appends a batch's results, so that a rerun can resume."""

import json
import os
import re
import shutil
from array import array
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np
from filelock import lock_descriptor

from corelm.configs.errors import StartError
from corelm.server.api.batch.requests import Line
from corelm.server.schema import Json

RESULT_START = b'{"id": "batch_req_'
RESULT = re.compile(re.escape(RESULT_START) + rb'([0-9a-f]{16})"')


class ResultFile:
    """`fingerprint` identifies the weights. A result without one is matched by its model's name."""

    def __init__(self, file: BinaryIO, fingerprint: str, model_names: Sequence[str]) -> None:
        self.file, self._fingerprint, self._model_names = file, fingerprint, model_names
        self.has_rejects = False
        self._keys = np.sort(np.array(array("Q", (key for key, _ in self.successes())), np.uint64))
        self.earlier = len(self._keys)

    def successes(self) -> Iterator[tuple[int, bytes]]:
        """Yields each with its request's key. An error or a truncated line sets `has_rejects`."""
        self.file.seek(0)
        for text in filter(bytes.strip, self.file):
            is_cut = not text.endswith(b"\n") and RESULT_START.startswith(text[: len(RESULT_START)])
            if is_cut or (result := self._parse(text))["error"]:
                self.has_rejects = True
            else:
                self._check_model(result)
                yield int(result["id"].removeprefix("batch_req_"), 16), text

    def unanswered(self, lines: Iterable[Line]) -> Iterator[Line]:
        """Each earlier result answers one line, so n equal lines get n results."""
        used = np.zeros(len(self._keys) + 1, np.int32)  # counted at the first of equal keys
        for line in lines:
            key = np.uint64(int(line.key, 16))
            first = self._keys.searchsorted(key)
            if key in self._keys[first + used[first] :][:1]:
                used[first] += 1
            else:
                yield line

    def add(self, line: Line, result: Json) -> None:
        result = {"id": f"batch_req_{line.key}", **result, "fingerprint": self._fingerprint}
        self.file.write(json.dumps(result).encode() + b"\n")
        self.file.flush()

    def _parse(self, text: bytes) -> Json:
        try:
            if RESULT.match(text) and "error" in (result := json.loads(text)):
                return dict(result)
        except ValueError:
            pass
        raise StartError(f"{self.file.name} holds something other than results: name a new file")

    def _check_model(self, result: Json) -> None:
        name = result["response"]["body"].get("model") or self._model_names[0]
        is_ours = name in self._model_names
        if "fingerprint" in result:
            is_ours = result["fingerprint"] == self._fingerprint
        if not is_ours:
            raise StartError(
                f"{self.file.name} holds the results of another model, or of other weights or "
                f"quantization ({name}): name a new file"
            )


@contextmanager
def open_results(path: Path, fingerprint: str, model_names: Sequence[str]) -> Iterator[ResultFile]:
    """Removes failed results from the file, because their requests are retried."""
    path = path.resolve()
    with ExitStack() as files:
        results = ResultFile(files.enter_context(_locked(path)), fingerprint, model_names)
        if results.has_rejects:
            kept = files.enter_context(_locked(spare := path.with_name(f".{path.name}.new")))
            kept.truncate(0)
            shutil.copymode(path, spare)
            kept.writelines(text for _, text in results.successes())
            kept.flush()
            os.fsync(kept.fileno())
            spare.replace(path)
            results.file = kept
        yield results


@contextmanager
def _locked(path: Path) -> Iterator[BinaryIO]:
    with path.open("a+b") as file:
        if not lock_descriptor(file.fileno(), blocking=False):
            raise StartError(f"another run is writing to {path}: name another file")
        yield file
