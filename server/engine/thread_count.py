"""Gives up threads while other processes hold their cores.

A kernel ends when its last thread does, so one thread that waits for a core stalls them all.
Results do not depend on the number of threads.
"""

import os
import threading
import time
from contextlib import suppress
from pathlib import Path

import torch

WINDOW_SECONDS = 0.25
TOLERATED_WAIT = 0.25  # in cores


class ThreadCountTuner:
    """For the engine's thread."""

    def __init__(self, most_threads: int) -> None:
        self.most_threads = self.threads = most_threads
        self._window_start = time.monotonic()
        self._waits, self._spare = _waits_for_a_core(), _spare_seconds()

    def adjust(self) -> None:
        """Call between steps."""
        now = time.monotonic()
        if (window := now - self._window_start) < WINDOW_SECONDS:
            return
        waits, spare = _waits_for_a_core(), _spare_seconds()
        waited = sum(wait - self._waits.get(task, wait) for task, wait in waits.items())
        missing_cores = int(waited / window + 1 - TOLERATED_WAIT)
        free_cores = round((spare - self._spare) / window)
        self._window_start, self._waits, self._spare = now, waits, spare
        threads = max(1, min(self.most_threads, self.threads + free_cores - missing_cores))
        if threads != self.threads:
            self.threads = threads
            torch.set_num_threads(threads)


def _waits_for_a_core() -> dict[str, float]:
    """Seconds so far, for this thread and each that is not Python's. Linux counts them."""
    others = {str(t.native_id) for t in threading.enumerate()} - {str(threading.get_native_id())}
    waits = {}
    for task in Path("/proc/self/task").iterdir():
        if task.name not in others:
            with suppress(OSError):  # the thread has ended, or the system does not count
                waits[task.name] = int((task / "schedstat").read_bytes().split()[1]) / 1e9
    return waits


def _spare_seconds() -> float:
    """What our cores have spent idle so far, or on work of low priority."""
    ours = {f"cpu{core}" for core in os.sched_getaffinity(0)}
    rows = [line.split() for line in Path("/proc/stat").read_text().splitlines()]
    nice_idle_iowait = (int(row[field]) for row in rows if row[0] in ours for field in (2, 4, 5))
    return sum(nice_idle_iowait) / os.sysconf("SC_CLK_TCK")
