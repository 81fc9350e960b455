"""What this process may use of the machine: cores and memory, under any cgroup limits."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

MIB = 1 << 20
# Past memory.high a process is not killed, but throttled to a crawl.
MEMORY_LIMITS = ("memory.max", "memory.high", "memory.limit_in_bytes")
# What a cgroup cannot give back without swap, in version 2 and in version 1.
HELD = (("anon", "shmem"), ("total_rss", "total_shmem"))


@dataclass(frozen=True)
class Machine:
    """Reads Linux's /proc and /sys under `root`."""

    root: Path = Path("/")

    def threads(self) -> int:
        """One for each physical core that we may use, and no more than the CPU quota pays for."""
        siblings = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
        cores = {self._read(siblings.format(cpu)) or cpu for cpu in os.sched_getaffinity(0)}
        return max(1, min([len(cores), *self._cpu_quotas()]))

    def free_memory(self) -> int:
        """Bytes that this process can still take. File pages count as free."""
        free = [self._field("proc/meminfo", "MemAvailable:") * 1024]
        for folder in self._cgroups("memory"):
            stat = folder / "memory.stat"
            held = max(sum(self._field(stat, name) for name in names) for names in HELD)
            limits = [self._read(folder / name) for name in MEMORY_LIMITS]
            free += [int(limit) - held for limit in limits if limit.isdigit()]
        return min(free)

    def _cpu_quotas(self) -> Iterator[int]:
        for folder in self._cgroups("cpu"):
            version_1 = [self._read(folder / f"cpu.cfs_{part}_us") for part in ("quota", "period")]
            quota, period = self._read(folder / "cpu.max").split() or version_1
            if quota.isdigit():
                yield int(quota) // int(period)

    def _cgroups(self, controller: str) -> Iterator[Path]:
        """Our cgroup and its ancestors, in version 1 or 2. A container sees only the topmost."""
        for line in self._read("proc/self/cgroup").splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                mount = Path("sys/fs/cgroup", controller if controllers else "")
                group = Path(path.lstrip("/"))
                yield from (mount / folder for folder in (group, *group.parents))

    def _field(self, path: str | Path, name: str) -> int:
        rows = (line.split() for line in self._read(path).splitlines())
        return next((int(row[1]) for row in rows if row[0] == name), 0)

    def _read(self, path: str | Path) -> str:
        try:
            return (self.root / path).read_text().strip()
        except OSError:
            return ""
