"""The queue's limits: how many requests may be open, and how much memory they may hold.

A request holds its memory until its last byte is sent. Only one that has not begun is refused.
"""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

from corelm.configs.errors import RequestError
from corelm.configs.machine import MIB

LEAST_BYTES = 64 * MIB  # the memory plan counts this as scratch
MOST_BYTES = 4096 * MIB
ARRIVALS_SHARE = 0.75  # new requests are refused beyond this share; the rest is for growing replies


class QueueLimits:
    """Only the event loop may use it."""

    def __init__(self, most_requests: int, spare_bytes: int) -> None:
        self.most_requests = most_requests
        self.most_bytes = min(LEAST_BYTES + spare_bytes, MOST_BYTES)
        self.requests = self.bytes = 0
        self.closed_because = ""
        self.growing: dict[Ticket, None] = {}  # see scores_memory.py; oldest first
        self.has_freed = asyncio.Event()

    @contextmanager
    def ticket(self) -> Iterator["Ticket"]:
        if self.closed_because:
            raise RequestError(self.closed_because, status=503)
        if self.requests >= self.most_requests:
            raise RequestError(
                f"{self.requests} requests are open: retry, or raise --max-num-queued-reqs",
                status=429,
            )
        ticket = Ticket(self)
        self.requests += 1
        try:
            yield ticket
        finally:
            self.requests -= 1
            self.bytes -= ticket.bytes
            self.growing.pop(ticket, None)
            self.has_freed.set()
            self.has_freed.clear()


class Ticket:
    """One open request's place in the queue, and the memory that it holds."""

    def __init__(self, queue_limits: QueueLimits) -> None:
        self.queue_limits = queue_limits
        self.bytes = 0

    def count(self, size: int) -> None:
        """For memory that has been taken already."""
        self.bytes += size
        self.queue_limits.bytes += size

    @contextmanager
    def holding(self, size: int) -> Iterator[None]:
        self.count(size)
        try:
            yield
        finally:
            self.count(-size)

    def charge(self, size: int) -> None:
        """Counts memory that a new request is about to take, or refuses the request."""
        room = int(self.queue_limits.most_bytes * ARRIVALS_SHARE)
        if self.bytes + size > room:
            raise RequestError(
                f"this request needs over {room // MIB} MiB, all that is set aside for requests: "
                "split it, lower n, logprobs or max_tokens, or give the server more memory",
                status=413,
            )
        if self.queue_limits.bytes + size > room:
            raise RequestError("the queue's memory is full: retry", status=429)
        self.count(size)
