"""Shares a pool of threads among requests, each of which may have many jobs for it."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Executor, Future
from typing import Any


class BoundedExecutor:
    """Queues one request's jobs, with at most `limit` in the pool, so that others get a turn."""

    def __init__(self, pool: Executor, limit: int) -> None:
        self._pool, self._free = pool, limit
        self._jobs: deque[tuple[Future[Any], Callable[[], Any]]] = deque()
        self._lock = threading.Lock()

    def submit(self, job: Callable[[], Any]) -> Future[Any]:
        future: Future[Any] = Future()
        with self._lock:
            self._jobs.append((future, job))
            self._start_next()
        return future

    def _start_next(self) -> None:
        if self._free and self._jobs:
            self._free -= 1
            self._pool.submit(self._run, *self._jobs.popleft())

    def _run(self, future: Future[Any], job: Callable[[], Any]) -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(job())
            except BaseException as error:
                future.set_exception(error)
        with self._lock:
            self._free += 1
            self._start_next()
