"""Runs many small jobs that release the GIL."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from operator import call
from typing import TypeVar

Result = TypeVar("Result")
LEAST_JOBS = 16  # that are worth starting threads for
NICENESS = 10  # on Linux it is a thread's own. A step beside these keeps nine tenths of its cores.


def in_threads(jobs: Sequence[Callable[[], Result]], threads: int) -> Iterator[Result]:
    """Their results in order. A job's error is raised in its place, and cancels the later ones."""
    if len(jobs) < LEAST_JOBS:
        yield from map(call, jobs)
        return
    with ThreadPoolExecutor(threads, "tokenizer", os.nice, (NICENESS,)) as pool:
        yield from pool.map(call, jobs)
