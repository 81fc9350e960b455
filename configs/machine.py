"""What this process may use of the machine: cores and memory, under any cgroup limits."""

import ctypes
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from corelm.configs.hybrid_cores import useful_cores

MIB = 1 << 20
# Past memory.high a process is not killed, but throttled to a crawl.
MEMORY_LIMITS = ("memory.max", "memory.high", "memory.limit_in_bytes")
# What a cgroup cannot give back without swap, in version 2 and in version 1.
HELD = (("anon", "shmem"), ("total_rss", "total_shmem"))
Cpus = frozenset[int]


def cpu_list(text: str) -> list[int]:
    """From Linux's form, as in 0-3,8."""
    spans = [[*map(int, span.split("-"))] for span in text.split(",") if span]
    return [cpu for span in spans for cpu in range(span[0], span[-1] + 1)]


def usable_cpus() -> Cpus:
    """With OMP_PROC_BIND or OMP_PLACES, OpenMP binds the thread that loads it to its first place.
    The other places then tell what the process was given."""
    cpus, openmp = os.sched_getaffinity(0), ctypes.CDLL(None)
    for place in range(openmp.omp_get_num_places() if hasattr(openmp, "omp_get_num_places") else 0):
        ids = (ctypes.c_int * openmp.omp_get_place_num_procs(place))()
        openmp.omp_get_place_proc_ids(place, ids)
        cpus.update(ids)
    return frozenset(cpus)


@dataclass(frozen=True)
class Machine:
    """Reads Linux's /proc and /sys under `root`."""

    root: Path = Path("/")

    def threads(self) -> int:
        """One for each physical core that we may use, and no more than the CPU quota pays for."""
        return max(1, min([len(self.cores()), *self._cpu_quotas()]))

    def cores(self) -> list[Cpus]:
        """The physical cores that we may use, node by node. Each is a set of logical CPUs."""
        siblings = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
        cores: dict[str | int, set[int]] = {}
        for cpu in (cpu for node in self.nodes() for cpu in sorted(node)):
            cores.setdefault(self.read(siblings.format(cpu)) or cpu, set()).add(cpu)
        slow = ",".join(self.read(f"sys/devices/cpu_{kind}/cpus") for kind in ("atom", "lowpower"))
        return useful_cores(map(frozenset, cores.values()), self.read, cpu_list(slow))

    def nodes(self) -> list[Cpus]:
        """Our CPUs on each NUMA node that has any."""
        ours, folders = usable_cpus(), self.root.glob("sys/devices/system/node/node[0-9]*")
        nodes = [ours & {*cpu_list(self.read(folder / "cpulist"))} for folder in folders]
        return sorted(filter(None, [*nodes, ours.difference(*nodes)]), key=min)

    def free_memory(self) -> int:
        """Bytes that this process can still take. File pages count as free."""
        free = [self._field("proc/meminfo", "MemAvailable:") * 1024]
        for folder in self._cgroups("memory"):
            stat = folder / "memory.stat"
            held = max(sum(self._field(stat, name) for name in names) for names in HELD)
            limits = [self.read(folder / name) for name in MEMORY_LIMITS]
            free += [int(limit) - held for limit in limits if limit.isdigit()]
        return min(free)

    def _cpu_quotas(self) -> Iterator[int]:
        for folder in self._cgroups("cpu"):
            version_1 = [self.read(folder / f"cpu.cfs_{part}_us") for part in ("quota", "period")]
            quota, period = self.read(folder / "cpu.max").split() or version_1
            if quota.isdigit():
                yield int(quota) // int(period)

    def _cgroups(self, controller: str) -> Iterator[Path]:
        """Our cgroup and its ancestors, in version 1 or 2. A container sees only the topmost."""
        for line in self.read("proc/self/cgroup").splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                mount = Path("sys/fs/cgroup", controller if controllers else "")
                group = Path(path.lstrip("/"))
                yield from (mount / folder for folder in (group, *group.parents))

    def _field(self, path: str | Path, name: str) -> int:
        rows = (line.split() for line in self.read(path).splitlines())
        return next((int(row[1]) for row in rows if row[0] == name), 0)

    def read(self, path: str | Path) -> str:
        try:
            return (self.root / path).read_text().strip()
        except OSError:
            return ""
