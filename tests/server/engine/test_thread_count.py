import pytest
import torch

from corelm.server.engine import thread_count as governor
from tests.servers import threaded_server


def test_threads_follow_the_cores_that_are_free(monkeypatch):
    clock, waits, spare = [0.0], {"1": 0.0}, [0.0]
    monkeypatch.setattr(governor, "time", type("Time", (), {"monotonic": lambda: clock[0]}))
    monkeypatch.setattr(governor, "_waits_for_a_core", waits.copy)
    monkeypatch.setattr(governor, "_spare_seconds", lambda: spare[0])
    torch.set_num_threads(8)
    keeper, seen = governor.ThreadCountTuner(8), []
    for waiting, free in ((0.1, 0), (0.6, 0), (2, 0), (0, 0.2), (0, 1.9), (30, 0), (0, 50)):
        clock[0] += 2
        waits["1"] += 2 * waiting
        spare[0] += 2 * free
        keeper.adjust()
        seen.append(torch.get_num_threads())
    assert seen == [8, 7, 5, 5, 7, 1, 8]


@pytest.mark.parametrize(("threads", "is_governed"), [(None, True), (2, False)])
def test_a_server_is_governed_unless_its_threads_are_given(tiny, monkeypatch, threads, is_governed):
    calls = []
    monkeypatch.setattr(governor.ThreadCountTuner, "adjust", lambda self: calls.append(self))
    with threaded_server(tiny, threads=threads) as client:
        client.complete(prompt="a")
    assert bool(calls) == is_governed
