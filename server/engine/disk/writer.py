"""Saves slots on a thread of its own, straight from the caches' memory.

On a few cores it would slow the steps, so it waits for a pause in them, but not for long.
A slot that is evicted before its turn is copied first. So saving never holds memory back from the
scheduler, and never makes a step wait for the disk.
"""

import logging
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from corelm.configs.machine import MIB
from corelm.server.engine.disk.folder import PrefixFolder
from corelm.server.engine.disk.tiers import Bytes, Tier

logger = logging.getLogger(__name__)

MOST_DELAY_SECONDS = 30
# Beside steps, it rests so many times as long as it works, or the engine would give up a thread.
REST_FACTOR = 7
MOST_COPIED_BYTES = 128 * MIB  # past this, the disk is too slow, and an evicted slot is not saved


@dataclass
class Unsaved:
    tier: Tier
    slot: int
    name: str
    time_ns: int
    is_new: bool  # it was computed, so any file that it has could not be used
    copy: Bytes | None = None


class Writer:
    def __init__(self, folder: PrefixFolder) -> None:
        self._folder = folder
        self._thread = ThreadPoolExecutor(1, "prefix-writer")  # Python's exit waits for it
        self._lock = threading.Lock()
        self._in_memory: dict[tuple[Tier, int], Unsaved] = {}
        self._copied_bytes, self._last_seconds = 0, 0.0
        self._has_failed = False
        self.may_start = threading.Event()  # the engine clears it while it is busy

    def keep(self, items: list[Unsaved]) -> None:
        """Each gets a file, or its file gets a new time."""
        with self._lock:
            new = [i for i in items if self._in_memory.setdefault((i.tier, i.slot), i) is i]
        if new:
            self._thread.submit(self._save_all, new, time.monotonic() + MOST_DELAY_SECONDS)

    def evicting(self, tier: Tier, slot: int) -> None:
        with self._lock:
            item = self._in_memory.pop((tier, slot), None)
            if item and self._copied_bytes < MOST_COPIED_BYTES:
                item.copy = tier.gather(slot)
                self._copied_bytes += tier.slot_bytes
                self.may_start.set()

    def finish(self) -> None:
        self.may_start.set()
        self._thread.submit(bool).result()

    def _save_all(self, items: list[Unsaved], due: float) -> None:
        while items:
            if not self._copied_bytes:
                self.may_start.wait(max(due - time.monotonic(), REST_FACTOR * self._last_seconds))
            started = time.thread_time()
            item = items.pop(0)
            try:
                is_there = not item.is_new and self._folder.touch(item.name, item.time_ns)
                if (content := self._take(item, not is_there)) is not None:
                    is_busy = not self.may_start.is_set()
                    self._folder.write(item.name, content.data, item.time_ns, is_busy)
                    self._has_failed = False
                self._last_seconds = time.thread_time() - started
            except OSError as error:
                if not self._has_failed:
                    logger.warning("The prefix cache cannot save to its folder: %s.", error)
                self._has_failed = True
                for skipped in (item, *items):  # each would meet the same, and maybe wait for it
                    self._take(skipped, False)
                return

    def _take(self, item: Unsaved, is_wanted: bool) -> Bytes | None:
        """Its content, if it is wanted and not lost. The slot is then free to change."""
        with self._lock:
            if self._in_memory.get((item.tier, item.slot)) is item:
                del self._in_memory[item.tier, item.slot]
                return item.tier.gather(item.slot) if is_wanted else None
            copy, item.copy = item.copy, None
            self._copied_bytes -= 0 if copy is None else len(copy)
            return copy if is_wanted else None
