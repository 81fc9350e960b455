"""How many threads run the kernels, and on which CPUs, by the flags and the environment."""

from typing import NamedTuple

from corelm.configs.machine import Cpus, Machine
from corelm.configs.thread_binding import forbids_pinning, listed_cpus


class ThreadPlan(NamedTuple):
    size: int
    places: list[Cpus]  # where each thread is pinned; empty if none is
    nodes: int = 1  # the NUMA nodes of those places


def plan_threads(asked: int | None, machine: Machine, may_pin: bool) -> ThreadPlan:
    """By default, threads are pinned only if there is one for every usable core. With fewer, as
    under a CPU quota, the cores are probably shared, and the OS knows best which are free."""
    listed = listed_cpus()
    count = asked or len(listed) or machine.threads()
    if forbids_pinning():
        return ThreadPlan(count, [])
    if listed and count != len(listed):
        return ThreadPlan(count, [frozenset(listed)] * count)
    places = [frozenset([cpu]) for cpu in listed] or machine.cores()
    if not (listed or (may_pin and count == len(places) > 1)):
        return ThreadPlan(count, [])
    # The first thread is the caller's, and threads that it starts inherit its CPUs. So it gets its
    # whole node, where the others leave it a core.
    used = frozenset().union(*places)
    nodes = [node & used for node in machine.nodes() if node & used]
    first = next(node for node in nodes if places[0] <= node)
    return ThreadPlan(count, [first, *places[1:]], len(nodes))
