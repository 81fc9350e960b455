"""Memory that counts only once it is written. This needs no torch."""

import mmap
from contextlib import suppress


def reserve_pages(size: int, huge_bytes: int = 0) -> mmap.mmap:
    """The first `huge_bytes` get huge pages."""
    region = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    # The KV cache is first written at many distant places. With huge pages on by default, each
    # would take 2 MiB at once. A kernel without huge pages refuses this advice, which is harmless.
    for length, advice in ((size, mmap.MADV_NOHUGEPAGE), (huge_bytes, mmap.MADV_HUGEPAGE)):
        with suppress(OSError):
            region.madvise(advice, 0, length)
    return region
