"""Lowers the thread count while other processes use our cores, and raises it again afterwards.

A kernel ends when its last thread does, so one thread that waits for a core stalls them all.
Results do not depend on the number of threads.
"""

import os
import threading
import time
from contextlib import suppress
from pathlib import Path

from corelm.configs.machine import Cpus
from corelm.ops.runtime.threads import Team

WINDOW_SECONDS = 0.25
TOLERATED_WAIT = 0.25  # seconds that our threads may wait for a core, in all, in each second


class ThreadCountTuner:
    """Only the engine's thread may use it."""

    def __init__(self, team: Team) -> None:
        self.team = team
        self._window_start = time.monotonic()
        self._waits, self._spare = _waits_for_a_core(), _spare_seconds(team.cpus)

    def adjust(self) -> None:
        """Call between steps."""
        team, now = self.team, time.monotonic()
        if (window := now - self._window_start) < WINDOW_SECONDS:
            return
        try:
            waits, spare = _waits_for_a_core(), _spare_seconds(team.cpus)
        except OSError:  # clients may hold every file descriptor
            return
        waited = sum(wait - self._waits.get(task, wait) for task, wait in waits.items())
        change = thread_change(waited / window, (spare - self._spare) / window)
        self._window_start, self._waits, self._spare = now, waits, spare
        if (threads := max(1, min(team.most, team.size + change))) != team.size:
            team.resize(threads)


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


def _spare_seconds(cpus: Cpus) -> float:
    """The seconds that our cores have spent idle, or on work of low priority."""
    ours = {f"cpu{core}" for core in cpus}
    rows = [line.split() for line in Path("/proc/stat").read_text().splitlines()]
    nice_idle_iowait = (int(row[field]) for row in rows if row[0] in ours for field in (2, 4, 5))
    return sum(nice_idle_iowait) / os.sysconf("SC_CLK_TCK")
