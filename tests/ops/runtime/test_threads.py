"""Where threads and weights go, on made-up machines and on this one."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from corelm.configs.machine import MIB, Machine
from corelm.configs.thread_binding import BIND
from corelm.configs.threads import ThreadPlan, plan_threads
from corelm.ops.runtime import memory
from corelm.ops.runtime.kernels import load_kernels
from corelm.ops.runtime.threads import Team

CPUS = sorted(os.sched_getaffinity(0))
needs_two_cpus = pytest.mark.skipif(len(CPUS) < 2, reason="one CPU leaves nothing to choose")


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Two nodes with alternating numbers, of two cores with two CPUs each, and a node of memory."""
    files = {f"cpu/cpu{i}/topology/thread_siblings_list": f"{i % 4},{i % 4 + 4}" for i in range(8)}
    files |= {
        f"node/node{i}/cpulist": f"{cpus}\n" for i, cpus in enumerate(["0,2,4,6", "1,3,5,7", ""])
    }
    for name, text in files.items():
        (path := tmp_path / "sys/devices/system" / name).parent.mkdir(parents=True)
        path.write_text(text)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)))
    return Machine(tmp_path)


@pytest.mark.parametrize(
    ("asked", "environment", "expected"),
    [
        (None, {}, (4, [{0, 2, 4, 6}, {2, 6}, {1, 5}, {3, 7}], 2)),
        (2, {}, (2, [], 1)),
        (8, {}, (8, [], 1)),
        (None, {BIND: "nobind"}, (4, [], 1)),
        (None, {"OMP_PROC_BIND": "false"}, (4, [], 1)),
        (None, {"OMP_PLACES": "cores"}, (4, [], 1)),
        (None, {BIND: "3,1|2,99"}, (3, [{1, 3}, {1}, {2}], 2)),
        (None, {BIND: "0,2"}, (2, [{0, 2}, {2}], 1)),
        (None, {BIND: "5"}, (1, [{5}], 1)),
        (3, {BIND: "0-1"}, (3, [{0, 1}] * 3, 1)),
    ],
)
def test_threads_get_cores_node_by_node(server, monkeypatch, asked, environment, expected):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert plan_threads(asked, server, True) == expected


def test_a_library_pins_nothing_unasked(server):
    assert plan_threads(None, server, False) == (4, [], 1)


def test_under_a_quota_the_cores_are_not_ours_alone(server):
    for name, text in {
        "proc/self/cgroup": "0::/",
        "sys/fs/cgroup/cpu.max": "300000 100000",
    }.items():
        (server.root / name).parent.mkdir(parents=True)
        (server.root / name).write_text(text)
    assert plan_threads(None, server, True) == (3, [], 1)


def on_a_new_thread(work):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()


def affinities(team):
    team.kernels.team_thread_ids(ids := torch.empty(team.size, dtype=torch.int32))
    return [os.sched_getaffinity(thread) for thread in ids.tolist()]


@needs_two_cpus
def test_a_whole_team_is_pinned_and_a_smaller_one_is_not(monkeypatch):
    places = [{CPUS[0]}, {CPUS[1]}, {CPUS[0]}]
    monkeypatch.setattr(memory, "numa_nodes", 1)

    def work():
        team = Team(load_kernels("portable", False), ThreadPlan(3, places, 2))
        assert affinities(team) == places and memory.numa_nodes == 2
        team.resize(2)
        assert affinities(team) == [set(CPUS)] * 2
        team.resize(3)
        team.release_caller()
        assert affinities(team) == [set(CPUS), *places[1:]]

    on_a_new_thread(work)


def test_a_refusal_to_pin_is_a_warning(caplog):
    plan = ThreadPlan(2, [set(CPUS), {1000}], 2)
    team = on_a_new_thread(lambda: Team(load_kernels("portable", False), plan))
    assert "Threads are not pinned" in caplog.text and team.size == 2 and memory.numa_nodes == 1


@pytest.mark.parametrize(("nodes", "size", "is_huge"), [(1, 4, True), (2, 4, False), (2, 99, True)])
def test_no_huge_page_spans_the_shares_of_several_nodes(monkeypatch, nodes, size, is_huge):
    monkeypatch.setattr(memory, "numa_nodes", nodes)
    monkeypatch.setattr(memory, "reserve", lambda size, huge_bytes: huge_bytes)
    assert memory.reserve_weight(size * MIB, size * MIB) == is_huge * size * MIB


@needs_two_cpus
def test_openmps_own_binding_costs_no_threads():
    code = "import torch; from corelm.configs.machine import Machine; print(Machine().threads())"
    environment = os.environ | {"OMP_PROC_BIND": "close"}
    assert (
        int(subprocess.check_output([sys.executable, "-c", code], env=environment))
        == Machine().threads()
    )
