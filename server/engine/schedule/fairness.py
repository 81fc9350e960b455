"""Fairness among requests, each of which may have many sequences: quotas, and whom to preempt."""

from collections import deque
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Generic, TypeVar

S = TypeVar("S")


@dataclass(eq=False)
class SequenceGroup(Generic[S]):
    """One request's sequences. They start in order, and are preempted in reverse."""

    running: list[S] = field(default_factory=list)
    waiting: deque[S] = field(default_factory=deque)
    quota: int = 0  # how many may run
    is_held: bool = False  # paused, because its client reads too slowly

    def __len__(self) -> int:
        return len(self.running) + len(self.waiting)


def assign_quotas(groups: Collection[SequenceGroup[S]], total: int) -> list[SequenceGroup[S]]:
    """Divides `total` evenly among the oldest groups, up to the size of each. Held groups get only
    what is left over. Returns the groups that have a quota or a running sequence."""
    active = list(islice((group for group in groups if not group.is_held), total))
    for group in groups:
        group.quota = 0
    for index, group in enumerate(sorted(active, key=len)):
        group.quota = min(len(group), total // (len(active) - index))
        total -= group.quota
    for group in groups:
        if group.is_held:
            group.quota = min(len(group.running), total)
            total -= group.quota
    return [group for group in groups if group.quota or group.running]


def first_victim(groups: Sequence[SequenceGroup[S]]) -> SequenceGroup[S]:
    """A held group, else the one with the most sequences running, and of those the newest."""
    active = (group for group in reversed(groups) if group.running)
    return max(active, key=lambda group: (group.is_held, len(group.running)))


def victims_for(
    starved: SequenceGroup[S], groups: Sequence[SequenceGroup[S]]
) -> Iterator[SequenceGroup[S]]:
    """Whom to preempt, one sequence at a time, for a group that has none running. Every group may
    lose all but its first sequence. Held groups and newer ones may lose that too."""
    for group in sorted(groups, key=lambda group: (not group.is_held, -len(group.running))):
        yield from [group] * (len(group.running) - (not group.is_held))
    newer = groups[: groups.index(starved) : -1]
    yield from (group for group in newer if group.running and not group.is_held)
