"""The queue's limits: how many requests may be open, and how much memory they may hold."""

from collections.abc import Iterator
from contextlib import contextmanager

from corelm.configs.errors import RequestError
from corelm.configs.machine import MIB

LEAST_BYTES = 64 * MIB  # the memory plan counts this as scratch
MOST_BYTES = 4096 * MIB
ARRIVALS_SHARE = 0.75  # of the memory, for new requests; the rest is for replies that are under way


class QueueLimits:
    """Only the event loop may use it."""

    def __init__(self, most_requests: int, spare_bytes: int) -> None:
        self.most_requests = most_requests
        self.most_bytes = min(LEAST_BYTES + spare_bytes, MOST_BYTES)
        self.requests = self.bytes = 0
        self.closed_because = ""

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


class Ticket:
    """One open request's place in the queue, and the memory that it holds."""

    def __init__(self, queue_limits: QueueLimits) -> None:
        self.queue_limits = queue_limits
        self.bytes = 0

    def charge(self, size: int, is_under_way: bool = False) -> None:
        """Counts memory that the request is about to take, or refuses the request."""
        room = int(self.queue_limits.most_bytes * (1 if is_under_way else ARRIVALS_SHARE))
        if self.bytes + size > room:
            raise RequestError(
                f"this request needs over {room // MIB} MiB, all that is set aside for requests: "
                "split it, lower n or logprobs, or give the server more memory",
                status=413,
            )
        if self.queue_limits.bytes + size > room:
            raise RequestError("the queue's memory is full: retry", status=429)
        self.bytes += size
        self.queue_limits.bytes += size
