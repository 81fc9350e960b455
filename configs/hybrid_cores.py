"""The cores worth using on a CPU that mixes fast and slow ones."""

from collections.abc import Callable, Iterable

# Threads take each other's tasks, so a slow core helps. But a kernel waits for its last task.
LEAST_SPEED = 0.4  # as a share of the fastest core's
FAST_SPEED = 0.9  # cores that differ by less keep their order, which is node by node
FULL_CAPACITY = 1024  # Linux's scale
INTEL_SLOW_CAPACITY = 640  # of an E-core, where Linux states none


def useful_cores(
    cores: Iterable[frozenset[int]], read: Callable[[str], str], intel_slow: Iterable[int]
) -> list[frozenset[int]]:
    """The fast ones come first, since the first thread also runs the serial work.

    `read` gives a file's text, or "". Intel's low-power cores lie outside the shared cache,
    where every barrier would be slow, and are left out.
    """
    slow, speeds, has_cache = {*intel_slow}, {}, {}
    for core in cores:
        folder = f"sys/devices/system/cpu/cpu{min(core)}"
        stated = int(read(f"{folder}/cpu_capacity") or FULL_CAPACITY)
        speeds[core] = min(stated, INTEL_SLOW_CAPACITY) if core & slow else stated
        has_cache[core] = not core & slow or bool(read(f"{folder}/cache/index3/size"))
    near = [core for core in speeds if has_cache[core]] or [*speeds]
    fastest = max(map(speeds.__getitem__, near), default=0)
    kept = (core for core in near if speeds[core] >= LEAST_SPEED * fastest)
    return sorted(kept, key=lambda core: speeds[core] < FAST_SPEED * fastest)
