"""The thread count, beside real busy processes."""

import os
import subprocess
import time
from concurrent.futures import Future
from contextlib import contextmanager
from itertools import cycle
from pathlib import Path

import pytest
import torch

from corelm.configs.threads import ThreadPlan
from corelm.ops.runtime.kernels import load_kernels
from corelm.ops.runtime.threads import Team
from corelm.server.engine.thread_count import WINDOW_SECONDS, ThreadCountTuner, thread_change
from tests.servers import threaded_server, wait_until


@pytest.mark.parametrize(
    ("waiting", "free", "change"),
    [(0.1, 0, 0), (0.6, 0, -1), (2, 0, -2), (0, 0.2, 0), (0, 1.9, 2), (1, 1, 0)],
)
def test_threads_follow_the_cores_that_are_free(waiting, free, change):
    assert thread_change(waiting, free) == change


@pytest.fixture(autouse=True)
def two_cores():
    """Threads and processes that the test starts inherit them."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(cores)[:2])
    yield
    os.sched_setaffinity(0, cores)


@contextmanager
def crowded():
    """Two busy processes for each core. Other load on the machine only adds to them."""
    if os.nice(0) > 0:
        pytest.skip("work of low priority counts as spare time")
    busy = [subprocess.Popen(["sh", "-c", "while :; do :; done"]) for _ in range(4)]
    try:
        for process, core in zip(busy, cycle(os.sched_getaffinity(0))):
            os.sched_setaffinity(process.pid, {core})
        yield
    finally:
        for process in busy:
            process.kill()
            process.wait()


def team(threads):
    return Team(load_kernels("portable", False), ThreadPlan(threads, []))


def idle_seconds():
    rows = {row[0]: row for row in map(str.split, Path("/proc/stat").read_text().splitlines())}
    ticks = sum(int(rows[f"cpu{core}"][4]) for core in os.sched_getaffinity(0))
    return ticks / os.sysconf("SC_CLK_TCK")


def test_threads_are_given_up_and_taken_back():
    tuner, deadline = ThreadCountTuner(team(2)), time.monotonic() + 30
    with crowded():
        while torch.get_num_threads() == 2:  # this loop is the work that has to wait
            assert time.monotonic() < deadline
            tuner.adjust()
    assert torch.get_num_threads() == 1
    idle_windows = 0
    for _ in range(20):
        start, idle = time.monotonic(), idle_seconds()
        time.sleep(WINDOW_SECONDS)
        tuner.adjust()
        if torch.get_num_threads() == 2:
            return
        if idle_seconds() - idle > 0.9 * (time.monotonic() - start):
            idle_windows += 1
            assert idle_windows < 3, "a core is idle, and no thread took it"
    pytest.skip("other work kept every core busy, so no thread could be taken back")


def engine_threads(client):
    """Gives the engine some work, and then asks its thread."""
    client.complete(prompt="a", max_tokens=50, ignore_eos=True)
    count = Future()
    client.worker._inbox.put(lambda: count.set_result(torch.get_num_threads()))
    return count.result(30)


def test_a_server_gives_up_threads(tiny):
    with threaded_server(tiny) as client, crowded():
        most = client.worker.engine.team.most
        if most == 1:
            pytest.skip("the two cores are one physical core")
        wait_until(lambda: engine_threads(client) < most)


def test_a_server_keeps_the_threads_that_it_was_given(tiny):
    with threaded_server(tiny, threads=2) as client, crowded():
        end = time.monotonic() + 6 * WINDOW_SECONDS
        while time.monotonic() < end:
            assert engine_threads(client) == 2
