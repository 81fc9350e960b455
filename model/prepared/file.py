"""One file of the cache: a header and some buffers, each with a checksum. This needs no torch."""

import ctypes
import json
import mmap
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import BinaryIO, NamedTuple

from xxhash import xxh3_128, xxh3_128_digest, xxh3_128_hexdigest

from corelm.ops.runtime.pages import reserve_pages

DIGEST_BYTES, LENGTH_BYTES, MOST_HEADER_BYTES = 16, 4, 64 << 20
PIECE_BYTES = 8 << 20
ZEROS = bytes(1 << 14)


class Header(NamedTuple):
    label: str  # for `corelm cache`
    key: str  # the hash of all that the content was made from
    buffers: list[tuple[int, int, str]]  # each one's size, the bytes of it stored, and their hash


class Content(NamedTuple):
    header: Header
    buffers: list[mmap.mmap]


def read_header(file: BinaryIO) -> Header:
    """Raises ValueError if it is damaged, or if another user could have put code into the file."""
    if os.fstat(file.fileno()).st_uid not in (os.geteuid(), 0):
        raise ValueError("it belongs to another user")
    digest, length = file.read(DIGEST_BYTES), int.from_bytes(file.read(LENGTH_BYTES))
    text = file.read(min(length, MOST_HEADER_BYTES))
    if xxh3_128_digest(text) != digest:
        raise ValueError("it is damaged")
    return Header(*json.loads(text))


def read_file(path: Path, key: str | None, count: Callable[[int], object] = int) -> Content | None:
    """None if it has another key. What is verified is our own copy, which no one can change.

    `count` is told of each piece's bytes, once they take memory.
    """
    with path.open("rb") as file:
        header = read_header(file)
        if key not in (None, header.key):
            return None
        # Neighbours that are all reserved before any is written can share huge pages.
        buffers = [_reserve(size or 1, stored) for size, stored, _ in header.buffers]
        for region, (_, stored, digest) in zip(buffers, header.buffers, strict=True):
            checksum, whole = xxh3_128(), memoryview(region)[:stored]
            for start in range(0, stored, PIECE_BYTES):
                _touch(piece := whole[start : start + PIECE_BYTES])
                count(file.readinto(piece))
                checksum.update(piece)
            if checksum.hexdigest() != digest:
                raise ValueError("it is damaged")
    return Content(header, buffers)


def _reserve(size: int, stored: int) -> mmap.mmap:
    is_full = size - stored < 4 * len(ZEROS)
    return reserve_pages(size, size if is_full else stored)


def _touch(piece: memoryview) -> None:
    """A page fault within a read holds a lock that the importing thread needs to map its memory."""
    ctypes.memset((ctypes.c_char * len(piece)).from_buffer(piece), 0, len(piece))


def _without_final_zeros(buffer: memoryview) -> memoryview:
    """A weight's unused end takes no memory, and must take none once it is read again."""
    end = len(buffer)
    while end and ZEROS.startswith(buffer[max(0, end - len(ZEROS)) : end]):
        end = max(0, end - len(ZEROS))
    return buffer[:end]


def file_parts(label: str, key: str, buffers: Iterable[memoryview]) -> list[memoryview]:
    """What a file with these buffers consists of."""
    entries, parts = [], []
    for buffer in buffers:
        parts.append(stored := _without_final_zeros(buffer))
        entries.append((len(buffer), len(stored), xxh3_128_hexdigest(stored)))
    text = json.dumps(Header(label, key, entries)).encode()
    return [memoryview(xxh3_128_digest(text) + len(text).to_bytes(LENGTH_BYTES) + text), *parts]
