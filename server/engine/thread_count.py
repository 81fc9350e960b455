"""Lowers the thread count while other processes use our cores, and raises it again afterwards.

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
TOLERATED_WAIT = 0.25  # seconds that our threads may wait for a core, in all, in each second


class ThreadCountTuner:
    """Only the engine's thread may use it."""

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
        change = thread_change(waited / window, (spare - self._spare) / window)
        self._window_start, self._waits, self._spare = now, waits, spare
        threads = max(1, min(self.most_threads, self.threads + change))
        if threads != self.threads:
            self.threads = threads
            torch.set_num_threads(threads)


def thread_change(waiting_threads: float, free_cores: float) -> int:
    """How many threads to add. Both arguments are averages over a window."""
    return round(free_cores) - int(waiting_threads + 1 - TOLERATED_WAIT)


def _waits_for_a_core() -> dict[str, float]:
    """The seconds that this thread and each OpenMP thread have spent on Linux's run queue."""
    others = {str(t.native_id) for t in threading.enumerate()} - {str(threading.get_native_id())}
    waits = {}
    for task in Path("/proc/self/task").iterdir():
        if task.name not in others:
            with suppress(OSError):  # the thread has ended, or the system does not count
                waits[task.name] = int((task / "schedstat").read_bytes().split()[1]) / 1e9
    return waits


def _spare_seconds() -> float:
    """The seconds that our cores have spent idle, or on work of low priority."""
    ours = {f"cpu{core}" for core in os.sched_getaffinity(0)}
    rows = [line.split() for line in Path("/proc/stat").read_text().splitlines()]
    nice_idle_iowait = (int(row[field]) for row in rows if row[0] in ours for field in (2, 4, 5))
    return sum(nice_idle_iowait) / os.sysconf("SC_CLK_TCK")
