"""Keeps a start's slow results on disk. It can begin to read before torch is imported.

A file's name says which model and flags it is for, so that a new result replaces the old one.
Whether it may be used depends only on its key: the hash of our code, of the libraries' versions,
and of all that the result was made from.
"""

import errno
import logging
import os
import re
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from xxhash import xxh3_128_hexdigest

from corelm.configs.engine import EngineConfig
from corelm.configs.machine import MIB, Machine
from corelm.model.prepared.file import Content, file_parts, read_file
from corelm.model.prepared.folder import SUFFIX, cache_folder, new_file
from corelm.model.prepared.identity import code_version, cpu_features

logger = logging.getLogger(__name__)

Result = TypeVar("Result")
NAMING_FLAGS = (
    "revision",
    "tokenizer",
    "hf_overrides",
    "dtype",
    "quantization",
    "kv_cache_dtype",
    "isa",
    "enforce_eager",
    "compilation_config",
)
IMPORT_BYTES = 768 * MIB  # what the start takes while the weights are read ahead, and to spare
WAIT_SECONDS = 0.05


def full_name(model: str) -> str:
    """As a label has it: a path is made absolute, and a name on the hub stays."""
    path = Path(model).expanduser()
    return str(path.resolve()) if os.access(path, os.F_OK) else model


class Unsaved(NamedTuple):
    label: str
    key: str
    buffers: list[memoryview]


class PreparedCache:
    """Without a folder, it keeps nothing. Any fault of the folder only costs time."""

    def __init__(self, settings: EngineConfig | None = None, role: str = "") -> None:
        self.folder = cache_folder(settings.cache_dir) if settings else None
        self._ahead: Future[Content | None] | None = None
        self._pieces_read: list[int] = []
        self._unsaved: dict[Path, Unsaved] = {}
        self._writer: threading.Thread | None = None
        if settings:
            name = full_name(settings.model)
            flags, defaults = asdict(settings), asdict(EngineConfig(model=name))
            given = {key: flags[key] for key in NAMING_FLAGS if flags[key] != defaults[key]}
            self._label = " ".join([role, name, *(f"{k}={v}" for k, v in given.items())]).strip()
            readable = re.sub(r"[^\w.]", "-", Path(name).name, flags=re.ASCII)[-40:]
            self._name = f"{readable}-{_hash(self._label, cpu_features())[:16]}"
            self._most_bytes = settings.cache_size

    def for_draft(self, settings: EngineConfig) -> "PreparedCache":
        """Another model's files, which this cache's `save` writes too."""
        other = PreparedCache(settings, role="draft model")
        other._unsaved = self._unsaved
        return other

    def read_ahead(self) -> "PreparedCache":
        """Begins to read the weights on another thread, if there is memory for them."""
        with suppress(OSError):
            path = self._path("weights") if self.folder else None
            if path and path.stat().st_size + IMPORT_BYTES < Machine().free_memory():
                reader = ThreadPoolExecutor(1, "read-ahead")
                self._ahead = reader.submit(_read, path, None, self._pieces_read.append)
        return self

    def bytes_read_ahead(self) -> int:
        """So far. The memory plan counts them as free, since it counts the weights."""
        has_failed = self._ahead and self._ahead.done() and not self._ahead.result()
        return 0 if has_failed else sum(self._pieces_read)

    def remember(self, item: str, compute: Callable[..., Result], *inputs: Any) -> Result:
        """compute(*inputs), which must depend on nothing that their reprs do not show."""
        if (result := self.recall(item, *inputs)) is None:
            self.keep(item, result := compute(*inputs), *inputs)
        return result

    def recall(self, item: str, *inputs: Any) -> Any:
        """What was kept with the same inputs, or None."""
        if not self.folder:
            return None
        from corelm.model.prepared.pickling import from_buffers  # imports torch

        key, path = _hash(code_version(), inputs), self._path(item)
        ahead = self._ahead if item == "weights" else None
        self._ahead = None if ahead else self._ahead
        content = ahead.result() if ahead else _read(path, key)
        if not content or content.header.key != key:
            return None
        with suppress(OSError):
            os.utime(path)  # the least recently used are deleted first
        return from_buffers(content.buffers, [stored for _, stored, _ in content.header.buffers])

    def keep(self, item: str, value: Any, *inputs: Any) -> None:
        """It is written by `save`, so its tensors must not change."""
        if self.folder:
            from corelm.model.prepared.pickling import to_buffers

            key = _hash(code_version(), inputs)
            self._unsaved[self._path(item)] = Unsaved(self._label, key, to_buffers(value))

    def save(self, must_wait: Callable[[], bool]) -> None:
        """Writes on a thread of low priority, which pauses while `must_wait`."""
        if self._unsaved:
            self._must_wait = must_wait
            self._writer = threading.Thread(target=self._write_all, name="cache", daemon=False)
            self._writer.start()

    def finish(self) -> None:
        if self._writer and self._writer.is_alive():
            logger.info("Saving the prepared weights, for a faster start.")
            self._must_wait = bool
            self._writer.join()

    def _write_all(self) -> None:
        with suppress(OSError):
            os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), 19)
        # The largest goes first, or making room for it could delete the others.
        sizes = {path: sum(map(len, item.buffers)) for path, item in self._unsaved.items()}
        for path in sorted(sizes, key=sizes.__getitem__, reverse=True):
            label, key, buffers = self._unsaved.pop(path)
            try:
                parts = file_parts(label, key, self._paced(buffers))
                with new_file(path, sum(map(len, parts)), self._most_bytes) as file:
                    file.writelines(self._paced(parts))
            except OSError as error:
                logger.info("%s is not saved, so the next start is slower: %s.", path, error)
                if isinstance(error, TimeoutError | PermissionError) or error.errno == errno.EROFS:
                    break  # the others would meet the same, and a stop would wait for each
        self._unsaved.clear()
        self._must_wait = bool  # it refers to the engine

    def _paced(self, buffers: list[memoryview]) -> Iterator[memoryview]:
        for buffer in buffers:
            while self._must_wait() and threading.main_thread().is_alive():
                time.sleep(WAIT_SECONDS)
            yield buffer

    def _path(self, item: str) -> Path:
        assert self.folder
        return self.folder / f"{self._name}.{item}{SUFFIX}"


NO_CACHE = PreparedCache()


def _read(path: Path, key: str | None, count: Callable[[int], object] = int) -> Content | None:
    try:
        return read_file(path, key, count)
    except FileNotFoundError:
        return None
    except (OSError, ValueError) as error:
        logger.info("%s is not used: %s.", path, error)
        return None


def _hash(*values: Any) -> str:
    return xxh3_128_hexdigest(ascii(values).encode())


code_version()  # before an upgrade can replace the files that were imported
