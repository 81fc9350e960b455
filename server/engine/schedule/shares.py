"""Fairness among requests, each of which may have many sequences: seats, turns and preemption."""

from collections import deque
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Generic, TypeVar

S = TypeVar("S")


@dataclass(eq=False)
class Share(Generic[S]):
    """One request's sequences. They start in order, and are preempted in reverse."""

    running: list[S] = field(default_factory=list)
    waiting: deque[S] = field(default_factory=deque)
    seats: int = 0  # how many may run
    is_held: bool = False

    def __len__(self) -> int:
        return len(self.running) + len(self.waiting)


def divide_seats(shares: Collection[Share[S]], seats: int) -> list[Share[S]]:
    """Evenly among the oldest, as far as each has sequences. Held ones keep only seats that no
    other wants. Returns those that have a seat, or a sequence that must give one up."""
    active = list(islice((share for share in shares if not share.is_held), seats))
    for share in shares:
        share.seats = 0
    for index, share in enumerate(sorted(active, key=len)):
        share.seats = min(len(share), seats // (len(active) - index))
        seats -= share.seats
    for share in shares:
        if share.is_held:
            share.seats = min(len(share.running), seats)
            seats -= share.seats
    return [share for share in shares if share.seats or share.running]


def first_to_yield(shares: Sequence[Share[S]]) -> Share[S]:
    """A held request, else the one with the most sequences running, and of those the newest."""
    active = (share for share in reversed(shares) if share.running)
    return max(active, key=lambda share: (share.is_held, len(share.running)))


def yielding_to(claimant: Share[S], shares: Sequence[Share[S]]) -> Iterator[Share[S]]:
    """Whom to preempt, one sequence at a time, for a request that has none running. Every request
    gives up all but its first sequence. Held ones give up that too, and so do newer ones, which
    overtook the claimant."""
    for share in sorted(shares, key=lambda share: (not share.is_held, -len(share.running))):
        yield from [share] * (len(share.running) - (not share.is_held))
    newer = shares[: shares.index(claimant) : -1]
    yield from (share for share in newer if share.running and not share.is_held)
