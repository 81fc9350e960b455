"""The cache's folder, within its bound. Only files with our suffix are ever deleted."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock

from corelm.configs.machine import MIB

SUFFIX = ".prepared"
UNFINISHED = f"unfinished{SUFFIX}"  # a killed writer leaves it, and the next one deletes it
LOCK_SECONDS = 120


def cache_folder(given: str | None) -> Path | None:
    """From --cache-dir. None if the cache is off."""
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "corelm")
    name = str(given or os.environ.get("CORELM_CACHE_DIR") or usual)
    name = os.path.expanduser(name)  # noqa: PTH111  (with no home, it leaves the ~)
    return None if name.lower() == "none" or name[0] == "~" else Path(name).absolute()


def cache_files(folder: Path, suffix: str = SUFFIX) -> dict[Path, os.stat_result]:
    """The least recently used come first."""
    stats = {}
    for path in folder.glob(f"*{suffix}"):
        with suppress(FileNotFoundError):  # another process has deleted it
            stats[path] = path.stat()
    return dict(sorted(stats.items(), key=lambda item: item[1].st_mtime_ns))


@contextmanager
def new_file(path: Path, size: int, most_bytes: int) -> Iterator[BinaryIO]:
    """It takes its name when the block ends. One process writes at a time, so the bound holds."""
    folder, unfinished = path.parent, path.with_name(UNFINISHED)
    folder.mkdir(0o700, parents=True, exist_ok=True)
    with FileLock(folder / f"lock{SUFFIX}.lock", LOCK_SECONDS):
        for outdated in (unfinished, path):
            outdated.unlink(missing_ok=True)
        _make_room(folder, size, most_bytes)
        try:
            with open(unfinished, "xb", opener=partial(os.open, mode=0o600)) as file:
                yield file
            unfinished.replace(path)
        finally:
            unfinished.unlink(missing_ok=True)


def _make_room(folder: Path, size: int, most_bytes: int) -> None:
    """The cache also takes no more than half of the disk that others leave."""
    files = cache_files(folder)
    used = sum(stat.st_size for stat in files.values())
    if size > most_bytes:
        raise OSError(f"{size // MIB} MiB are more than --cache-size")
    if size > (most_bytes := min(most_bytes, (used + shutil.disk_usage(folder).free) // 2)):
        raise OSError(f"{size // MIB} MiB would take over half of the disk's free space")
    for path, stat in files.items():
        if used + size > most_bytes:
            path.unlink(missing_ok=True)
            used -= stat.st_size
