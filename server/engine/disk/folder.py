"""The cache's files, within their bound. Several processes may share the folder.

A file is a 128-bit checksum of its name and content, then that content. Its time of modification
ranks it for deletion. Only files with our suffix are ever deleted.
"""

import fcntl
import logging
import mmap
import os
import shutil
from contextlib import suppress
from functools import partial
from pathlib import Path

from filelock import FileLock
from xxhash import xxh3_128

from corelm.configs.errors import StartError
from corelm.model.prepared.folder import cache_files
from corelm.ops.runtime.pages import reserve_pages

logger = logging.getLogger(__name__)

SUFFIX = ".prefix"
CHECKSUM_BYTES = 16
LOCK_SECONDS = 10
KEPT_SHARE = 0.9  # of the bound, after deleting, so that the folder is seldom listed
private = partial(os.open, mode=0o600)


class PrefixFolder:
    def __init__(self, path: str, most_bytes: int) -> None:
        self.path = Path(os.path.expanduser(path)).absolute()  # noqa: PTH111  (it never raises)
        self.most_bytes = most_bytes
        try:
            self.path.mkdir(0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise StartError(f"cannot use --prefix-cache-dir {path}: {error.strerror}") from error
        self._lock = FileLock(self.path / f"{SUFFIX}.lock", LOCK_SECONDS, mode=0o600)
        self._count_path = self.path / f"{SUFFIX}.bytes"
        self._pages = memoryview(b"")

    def has(self, name: str) -> bool:
        return os.access(self._path_of(name), os.R_OK)

    def read(self, name: str, content: memoryview) -> bool:
        """Fills `content`, and says if it is sound. A file that is not is deleted."""
        path = self._path_of(name)
        with suppress(OSError), path.open("rb") as file:
            stat, checksum = os.fstat(file.fileno()), file.read(CHECKSUM_BYTES)
            is_whole = file.readinto(content) == len(content) == stat.st_size - CHECKSUM_BYTES
            is_ours = stat.st_uid in (os.geteuid(), 0)
            if is_whole and is_ours and checksum == _checksum(name, content):
                return True
            logger.info("%s is damaged or another user's, so it is computed again.", path)
            path.unlink()
        return False

    def touch(self, name: str, time_ns: int) -> bool:
        """False if there is no such file."""
        try:
            os.utime(self._path_of(name), ns=(time_ns, time_ns))
        except FileNotFoundError:
            return False
        return True

    def write(self, name: str, content: memoryview, time_ns: int, direct: bool = False) -> None:
        """One process writes at a time, so the bound holds. A file gets its name once whole.

        A `direct` write passes the page cache by. It waits for the disk, but takes less of a core.
        """
        checksum, unfinished = _checksum(name, content), self._path_of("unfinished")
        self.path.mkdir(0o700, parents=True, exist_ok=True)  # it may be deleted at any time
        with self._lock:
            unfinished.unlink(missing_ok=True)  # a killed writer leaves it
            self._make_room(CHECKSUM_BYTES + len(content))
            try:
                with open(unfinished, "xb", opener=private) as file:
                    if direct:
                        self._write_direct(file.fileno(), checksum, content)
                    else:
                        file.writelines([checksum, content])
                os.utime(unfinished, ns=(time_ns, time_ns))
                unfinished.replace(self._path_of(name))
            except OSError:
                unfinished.unlink(missing_ok=True)
                raise

    def _write_direct(self, file: int, checksum: bytes, content: memoryview) -> None:
        """O_DIRECT takes only whole pages of aligned memory."""
        size = CHECKSUM_BYTES + len(content)
        padded = size + -size % mmap.PAGESIZE
        if len(self._pages) < padded:
            self._pages = memoryview(reserve_pages(2 * padded, 2 * padded))
        self._pages[:CHECKSUM_BYTES], self._pages[CHECKSUM_BYTES:size] = checksum, content
        with suppress(OSError):  # a file system without it takes the same write
            fcntl.fcntl(file, fcntl.F_SETFL, os.O_DIRECT)
        if os.write(file, self._pages[:padded]) < padded:
            raise OSError("the disk is full")
        os.ftruncate(file, size)

    def _make_room(self, size: int) -> None:
        """The count of bytes rises before a write, so it is never too low. Deleting renews it.

        The cache also takes no more than half of the disk that others leave.
        """
        self._count_path.touch(0o600)
        with self._count_path.open("r+b", 0) as count:
            used = int.from_bytes(count.read(8)) or self._delete_down_to(self.most_bytes)
            most = min(self.most_bytes, (used + shutil.disk_usage(self.path).free) // 2)
            if size > most:
                raise OSError(f"{size} bytes are more than the bound or the disk allows")
            if used + size > most:
                used = self._delete_down_to(int(most * KEPT_SHARE) - size)
            os.pwrite(count.fileno(), (used + size).to_bytes(8), 0)

    def _delete_down_to(self, most: int) -> int:
        """Returns the bytes that are left."""
        files = cache_files(self.path, SUFFIX)
        used = sum(stat.st_size for stat in files.values())
        for path, stat in files.items():
            if used > most:
                path.unlink(missing_ok=True)
                used -= stat.st_size
        return used

    def _path_of(self, name: str) -> Path:
        return self.path / f"{name}{SUFFIX}"


def _checksum(name: str, content: memoryview) -> bytes:
    checksum = xxh3_128(name.encode())
    checksum.update(content)
    return checksum.digest()
