import pytest

from corelm.configs.machine import Machine

GIB = 1 << 30
V1 = {"proc/self/cgroup": "4:memory:/docker/a\n2:cpu,cpuacct:/docker/a"}
V2 = {"proc/self/cgroup": "0::/pod/a"}
V1_MEMORY = "sys/fs/cgroup/memory/memory."
V1_STAT = f"rss 5\ntotal_rss {GIB}\ntotal_cache {3 * GIB}\ntotal_shmem {2 * GIB}"
V2_STAT = f"anon {GIB}\nfile {3 * GIB}\nshmem {2 * GIB}"


@pytest.fixture
def machine(tmp_path, monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(8)))

    def make(files):
        for name, text in ({"proc/meminfo": f"MemAvailable: {16 << 20} kB"} | files).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        return Machine(tmp_path)

    return make


def v1_quota(quota):
    folder = "sys/fs/cgroup/cpu"
    return V1 | {f"{folder}/cpu.cfs_quota_us": quota, f"{folder}/cpu.cfs_period_us": 100000}


SIBLINGS = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"


@pytest.mark.parametrize(
    ("files", "threads"),
    [
        (V2 | {"sys/fs/cgroup/cpu.max": "200000 100000"}, 2),
        (V2 | {"sys/fs/cgroup/pod/cpu.max": "150000 100000"}, 1),
        (V2 | {"sys/fs/cgroup/pod/a/cpu.max": "50000 100000"}, 1),
        (V2 | {"sys/fs/cgroup/cpu.max": "max 100000"}, 8),
        (v1_quota(300000), 3),
        (v1_quota(-1), 8),
        ({SIBLINGS.format(cpu): f"{cpu % 4},{cpu % 4 + 4}" for cpu in range(8)}, 4),
    ],
)
def test_threads(machine, files, threads):
    assert machine(files).threads() == threads


@pytest.mark.parametrize(
    ("files", "gib"),
    [
        (V2 | {"sys/fs/cgroup/memory.max": "max"}, 16),
        (V2 | {"sys/fs/cgroup/memory.max": 4 * GIB, "sys/fs/cgroup/memory.stat": f"anon {GIB}"}, 3),
        (V2 | {"sys/fs/cgroup/memory.max": 4 * GIB, "sys/fs/cgroup/pod/memory.high": 2 * GIB}, 2),
        (V2 | {"sys/fs/cgroup/memory.high": 4 * GIB, "sys/fs/cgroup/memory.stat": V2_STAT}, 1),
        (V1 | {"sys/fs/cgroup/memory/memory.limit_in_bytes": 4 * GIB}, 4),
        (V1 | {V1_MEMORY + "limit_in_bytes": 4 * GIB, V1_MEMORY + "stat": V1_STAT}, 1),
        (V1 | {"sys/fs/cgroup/memory/memory.limit_in_bytes": 9223372036854771712}, 16),
    ],
)
def test_free_memory(machine, files, gib):
    assert machine(files).free_memory() == gib * GIB


def each_cpu(name, values):
    return {f"sys/devices/system/cpu/cpu{cpu}/{name}": value for cpu, value in values.items()}


PAIRED = {SIBLINGS.format(cpu): "4-5" if cpu < 6 else "6-7" for cpu in range(4, 8)}
INTEL = PAIRED | {"sys/devices/cpu_atom/cpus": "0-3"}


@pytest.mark.parametrize(
    ("files", "firsts"),
    [
        (INTEL | each_cpu("cache/index3/size", dict.fromkeys(range(8), "24M")), [4, 6, 0, 1, 2, 3]),
        (INTEL | each_cpu("cache/index3/size", dict.fromkeys(range(2, 8), "24M")), [4, 6, 2, 3]),
        (
            PAIRED
            | {"sys/devices/cpu_lowpower/cpus": "0-1", "sys/devices/cpu_atom/cpus": "2-3"}
            | each_cpu("cache/index3/size", dict.fromkeys(range(2, 8), "24M")),
            [4, 6, 2, 3],
        ),
        (each_cpu("cpu_capacity", dict(enumerate([1024, 1009] * 4))), [*range(8)]),
        ({"sys/devices/cpu_atom/cpus": "0-7"}, [*range(8)]),
        (each_cpu("cpu_capacity", dict(enumerate([300] * 4 + [800] * 3 + [1024]))), [7, 4, 5, 6]),
        (each_cpu("cpu_capacity", dict.fromkeys(range(8), 300)), [*range(8)]),
    ],
    ids=[
        "E-cores",
        "low-power cores",
        "low-power cores apart",
        "nearly alike",
        "only E-cores",
        "Arm with three kinds",
        "only little cores",
    ],
)
def test_fast_cores_come_first_and_the_slowest_are_left_out(machine, files, firsts):
    assert [min(core) for core in machine(files).cores()] == firsts
