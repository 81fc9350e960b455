"""Runs many small jobs that release the GIL."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from operator import call
from typing import TypeVar

Result = TypeVar("Result")
TASK_JOBS = 16  # handing over a task takes the GIL from the engine
NICENESS = 10  # on Linux it is a thread's own. A step beside these keeps nine tenths of its cores.


def in_threads(jobs: Sequence[Callable[[], Result]], threads: int) -> Iterator[Result]:
    """Their results in order. A job's error is raised in its place, and cancels the later ones."""
    if len(jobs) <= TASK_JOBS:
        yield from map(call, jobs)
        return
    tasks = (jobs[first : first + TASK_JOBS] for first in range(0, len(jobs), TASK_JOBS))
    pool = ThreadPoolExecutor(threads, "tokenizer", os.nice, (NICENESS,))
    try:
        for results, error in pool.map(_until_error, tasks):
            yield from results
            if error:
                raise error
    finally:
        pool.shutdown(cancel_futures=True)


def _until_error(jobs: Sequence[Callable[[], Result]]) -> tuple[list[Result], Exception | None]:
    results: list[Result] = []
    try:
        results.extend(job() for job in jobs)
    except Exception as error:
        return results, error
    return results, None
