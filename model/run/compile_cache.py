"""Repairs Inductor's cache. Loading a library that was cut short would end in SIGBUS."""

import logging
import struct
from importlib import import_module
from pathlib import Path

from filelock import FileLock

logger = logging.getLogger(__name__)

# In a 64-bit ELF header: where the section table starts, the size of an entry, and their number.
SECTION_TABLE = struct.Struct("<40xQ10xHH")


def cache_folder() -> Path:
    return Path(import_module("torch._inductor.runtime.cache_dir_utils").cache_dir())


def remove_cut_libraries() -> None:
    """Inductor builds again whatever is missing."""
    for library in filter(_is_cut, cache_folder().glob("*/*.so")):
        # Another process may still be writing it, under Inductor's lock.
        with FileLock(cache_folder() / "locks" / f"{library.name.split('.')[0]}.lock"):
            if _is_cut(library):
                logger.warning("%s is cut short, so it is built again.", library)
                library.unlink()


def _is_cut(library: Path) -> bool:
    """The linker puts the section table at the very end of the file."""
    with library.open("rb") as file:
        header = file.read(SECTION_TABLE.size)
    if len(header) < SECTION_TABLE.size:
        return True
    start, entry_size, entries = SECTION_TABLE.unpack(header)
    return not 0 < start + entry_size * entries <= library.stat().st_size
