"""How many threads run the kernels, and on which CPUs, by the flags and the environment."""

import logging
import os
import re
from typing import NamedTuple

from corelm.configs.errors import StartError
from corelm.configs.machine import Cpus, Machine, cpu_list, usable_cpus

logger = logging.getLogger(__name__)

BIND = "VLLM_CPU_OMP_THREADS_BIND"
OPENMP_BINDINGS = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY")


class ThreadPlan(NamedTuple):
    size: int
    places: list[Cpus]  # where each thread is pinned; empty if none is
    nodes: int = 1  # the NUMA nodes of those places


def plan_threads(asked: int | None, machine: Machine, may_pin: bool) -> ThreadPlan:
    """By default, threads are pinned only if there is one for every usable core. With fewer, as
    under a CPU quota, the cores are probably shared, and the OS knows best which are free."""
    listed = listed_cpus()
    count = asked or len(listed) or machine.threads()
    if _bind_setting() == "nobind" or any(map(os.environ.get, OPENMP_BINDINGS)):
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


def listed_cpus() -> list[int]:
    """Those that VLLM_CPU_OMP_THREADS_BIND names, in its order, as far as we may use them."""
    text = _bind_setting()
    if text in ("", "auto", "all", "nobind"):
        return []
    if not re.fullmatch(r"(\d{1,4}(-\d{1,4})?(,|$))+", text):
        raise StartError(f"{BIND} must be auto, nobind, or cores as in 0-3,8")
    usable = usable_cpus()
    if not (cpus := [cpu for cpu in dict.fromkeys(cpu_list(text)) if cpu in usable]):
        logger.warning("Ignoring %s: cannot use cores %s.", BIND, text)
    return cpus


def _bind_setting() -> str:
    return os.environ.get(BIND, "").replace("|", ",").replace(" ", "").lower()
