"""One request, or one client, must not cost the others their share."""

import json
import resource
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from corelm import SamplingParams, StructuredOutputsParams
from corelm.model.sampling.scores import Logits
from corelm.server.api.http.transport import connection
from corelm.server.engine import worker
from corelm.server.engine.bounded_executor import BoundedExecutor
from corelm.server.engine.thread_count import WINDOW_SECONDS
from tests.checkpoints import eager, random_tokens
from tests.servers import metric, open_request, threaded_server, wait_until


def test_a_prompt_is_scored_once_for_all_its_choices(client, monkeypatch):
    body = {"prompt": random_tokens(100), "prompt_logprobs": 1, "max_tokens": 1}
    [alone] = client.complete(**body)["choices"]
    scored, score = [], Logits.scores
    monkeypatch.setattr(Logits, "scores", lambda *args: scored.append(1) or score(*args))
    choices = client.complete(**body, n=16)["choices"]
    assert len(scored) == 99
    assert [choice["prompt_logprobs"] for choice in choices] == [alone["prompt_logprobs"]] * 16


def test_grammars_stay_within_the_threads(tiny):
    llm, before = eager(tiny, threads=2), set(threading.enumerate())
    rule = StructuredOutputsParams(regex="[a-z]{30}")
    llm.generate("a", SamplingParams(n=64, max_tokens=20, structured_outputs=rule))
    assert 1 <= sum(t.name.startswith("grammar") for t in set(threading.enumerate()) - before) <= 2


def test_a_requests_slow_masks_do_not_queue_ahead_of_anothers():
    release = threading.Event()
    with ThreadPoolExecutor(2) as pool:
        slow_executor = BoundedExecutor(pool, 1)
        slow = [slow_executor.submit(release.wait) for _ in range(16)]
        try:
            assert BoundedExecutor(pool, 1).submit(lambda: 7).result(10) == 7 and slow[1].cancel()
        finally:
            release.set()
        assert slow[-1].result(10)


def test_the_engine_outlives_a_lack_of_file_descriptors(tiny, slow_steps):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    with threaded_server(tiny) as client, open_request(client):
        wait_until(lambda: client.worker.engine.scheduler.running)
        with ExitStack() as restore:
            restore.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
            resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
            time.sleep(2 * WINDOW_SECONDS)
        assert client.complete(prompt="a", max_tokens=2)["choices"]


def test_a_stream_waits_for_a_slow_reader_and_loses_nothing(tiny):
    with threaded_server(tiny) as client:
        body = {"n": 8, "logprobs": 20, "max_tokens": 150, "seed": 1, "ignore_eos": True}
        with open_request(client, stream=True, **body) as peer:
            peer.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
            groups = client.worker.engine.scheduler.groups
            wait_until(lambda: any(group.is_held for group in [*groups.values()]))
            assert client.complete(prompt="a", max_tokens=20, ignore_eos=True)["choices"]
            [outbox] = client.worker._outboxes.values()
            assert outbox.events.qsize() < worker.MOST_UNREAD / 2
            frames = 0
            for line in peer.makefile("rb"):
                if b"[DONE]" in line:
                    break
                frames += line.startswith(b"data: ")
        assert frames == 8 * 150 == metric(client, "generation_tokens_total") - 20


def test_a_body_that_keeps_arriving_is_served(client, monkeypatch):
    monkeypatch.setattr(connection, "PATIENCE", 0.4)
    body = json.dumps({"prompt": "slowly"})
    with socket.create_connection(("127.0.0.1", client.port), timeout=10) as peer:
        head = "POST /tokenize HTTP/1.1\r\nhost: x\r\ncontent-type: application/json\r\n"
        peer.sendall(f"{head}content-length: {len(body)}\r\n\r\n".encode())
        for character in body:
            time.sleep(0.07)
            peer.sendall(character.encode())
        assert peer.recv(12) == b"HTTP/1.1 200"
