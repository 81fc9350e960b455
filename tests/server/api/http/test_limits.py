"""Past a limit comes a quick refusal, and a client that stalls is dropped."""

import json
import resource
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from corelm.server.api.http import body_limits as body
from corelm.server.api.http.transport import connection
from corelm.server.chat.messages import MAX_MESSAGES
from corelm.server.text.tokenizer import Tokenizer
from tests.checkpoints import edit_json
from tests.servers import (
    command_server,
    memory_growth_mib,
    open_request,
    threaded_server,
    undisturbed,
    user,
    wait_until,
)

COMPLETIONS = "/v1/completions"
TEXT = st.text('"\\[]{},a', max_size=6)
VALUES = st.recursive(TEXT, lambda inner: st.lists(inner) | st.dictionaries(TEXT, inner))


def containers_and_depth(value):
    if isinstance(value, str):
        return 0, 0
    inner = [*map(containers_and_depth, value.values() if isinstance(value, dict) else value)]
    return 1 + sum(count for count, _ in inner), 1 + max((depth for _, depth in inner), default=0)


@given(VALUES)
def test_marks_in_strings_are_not_counted(value):
    assert body.measure(json.dumps(value).encode())[1:] == containers_and_depth(value)


@pytest.mark.parametrize(
    ("extra", "named"),
    [
        ("[" * body.MAX_DEPTH + "]" * body.MAX_DEPTH, "nesting"),
        ("[" + "0," * body.MAX_VALUES + "0]", "values"),
        ("[" + "{}," * body.MAX_CONTAINERS + "0]", "objects and arrays"),
        ("\0", "UTF-8"),
    ],
    ids=len,
)
def test_a_body_too_deep_or_too_wide(client, extra, named):
    content, headers = f'{{"prompt":"a","extra":{extra}}}', {"content-type": "application/json"}
    response = client.post(COMPLETIONS, content=content, headers=headers)
    assert response.status_code == 400 and named in response.json()["error"]["message"]


def test_a_giant_header(client):
    answer = b""
    peer = socket.create_connection(("127.0.0.1", client.port))
    with undisturbed(client), peer, suppress(ConnectionError):
        peer.sendall(b"GET /health HTTP/1.1\r\nhost: x\r\nx: " + b"a" * (8 << 20) + b"\r\n\r\n")
        answer = peer.recv(12)
    assert answer in (b"", b"HTTP/1.1 400")
    assert client.get("/health").status_code == 200


def test_too_many_messages_or_tokens(client):
    many = user("") * (MAX_MESSAGES + 1)
    for path in ("/v1/chat/completions", "/tokenize"):
        assert str(MAX_MESSAGES) in client.refusal(path, messages=many)["message"]
    assert client.refusal("/v1/responses", input=many)["param"] == "input"
    assert "in all" in client.refusal(COMPLETIONS, prompt=["a" * 500] * 2048)["message"]
    assert "times n" in client.refusal(COMPLETIONS, prompt=["a"] * 17, n=128)["message"]
    schema = {"enum": [str(number) for number in range(200_000)]}
    refusal = client.refusal(COMPLETIONS, prompt="a", structured_outputs={"json": schema})
    assert "at most 1048576 bytes" in refusal["message"]


@pytest.mark.parametrize(
    "path", [COMPLETIONS, "/v1/chat/completions", "/v1/responses", "/tokenize"]
)
def test_prompts_are_tokenized_off_the_event_loop(client, monkeypatch, path):
    encode, began, health_answered = Tokenizer.encode, threading.Event(), threading.Event()

    def stuck(*args):
        began.set()
        assert health_answered.wait(5)
        return encode(*args)

    monkeypatch.setattr(Tokenizer, "encode", stuck)
    fields = {"/v1/chat/completions": {"messages": user("a")}, "/v1/responses": {"input": "a"}}
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(client.ok, path, **fields.get(path, {"prompt": "a"}))
        assert began.wait(30) and client.get("/health").status_code == 200
        health_answered.set()
        reply.result()


def test_a_long_prompt_keeps_its_end_when_truncated(client):
    text = "".join(map(str, range(30_000)))
    reply = client.complete(prompt=text, truncate_prompt_tokens=400, echo=True, max_tokens=0)
    assert reply["choices"][0]["text"] == text[-400:]


def test_input_past_a_limit_leaves_memory_flat(tiny_copy, tmp_path):
    edit_json(tiny_copy / "config.json", max_position_embeddings=40960)
    with command_server(tmp_path / "log", "serve", tiny_copy, "--enforce-eager") as client:

        def send_too_much():
            for path, pairs in ((COMPLETIONS, 650_000), ("/tokenize", 2_000_000)):
                client.refusal(path, prompt="1," * pairs)
            for field in ({"n": 10**8}, {"stop": ["a"] * 100_000}, {"prompt": ["a"] * 100_000}):
                client.refusal(COMPLETIONS, **{"prompt": "a"} | field)
            with suppress(httpx.TransportError):
                assert client.get("/health", headers={"x": "a" * (80 << 20)}).status_code == 400
            with suppress(httpx.TransportError):
                endless = (b" " * (1 << 20) for _ in range(200))
                assert client.post(COMPLETIONS, content=endless).status_code == 413

        assert memory_growth_mib(client.process.pid, send_too_much) < 64
        client.complete(prompt="a")


def test_a_full_queue(tiny, slow_steps):
    with threaded_server(tiny, {"max_num_queued_reqs": 2}) as client:
        queue_limits = client.service.queue_limits
        with open_request(client), open_request(client):
            wait_until(lambda: queue_limits.requests == 2)
            response = client.post(COMPLETIONS, json={"prompt": "a"})
            assert (response.status_code, response.headers["retry-after"]) == (429, "1")
            assert client.get("/health").status_code == 200
        wait_until(lambda: queue_limits.requests == queue_limits.bytes == 0)
        client.complete(prompt="a", max_tokens=1)


def test_the_queues_memory(tiny, slow_steps):
    with threaded_server(tiny) as client:
        queue_limits, scheduler = client.service.queue_limits, client.worker.engine.scheduler
        queue_limits.most_bytes = 1 << 20
        assert "lower n" in client.refusal(COMPLETIONS, 413, prompt="a", n=128)["message"]
        with open_request(client, n=64):
            wait_until(lambda: scheduler.running)
            client.refusal(COMPLETIONS, 429, prompt="a", n=64)
        wait_until(lambda: not queue_limits.bytes)
        # A reply that is kept whole must fit. A stream keeps nothing.
        growing = {"prompt": "a", "n": 32, "logprobs": 20, "max_tokens": 4, "ignore_eos": True}
        client.refusal(COMPLETIONS, 413, **growing)
        assert len(client.chunks(COMPLETIONS, **growing)) == 128


def test_a_burst_of_a_thousand_waits_and_is_served(client):
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with ExitStack() as stack:
        peers = [stack.enter_context(open_request(client, max_tokens=8)) for _ in range(1000)]
        assert client.get("/health").status_code == 200
        assert {peer.recv(12) for peer in peers} == {b"HTTP/1.1 200"}


@pytest.mark.parametrize(
    "sent", [b"", b"POST /tokenize HT", b"POST / HTTP/1.1\r\nhost: x\r\ncontent-length: 9\r\n\r\n{"]
)
def test_a_client_that_stops_sending_is_dropped(client, monkeypatch, sent):
    monkeypatch.setattr(connection, "PATIENCE", 0.2)
    with socket.create_connection(("127.0.0.1", client.port), timeout=10) as peer:
        peer.sendall(sent)
        assert peer.recv(1) == b""
    wait_until(lambda: not client.service.queue_limits.requests)


def test_a_client_that_stops_reading_frees_its_blocks(tiny, monkeypatch, slow_steps):
    monkeypatch.setattr(connection, "PATIENCE", 0.5)
    with threaded_server(tiny) as client:
        scheduler = client.worker.engine.scheduler
        with open_request(client, stream=True, n=64, logprobs=20, max_tokens=1000):
            wait_until(lambda: scheduler.running)
            wait_until(lambda: scheduler.pool.free == scheduler.pool.size, 20)
        client.complete(prompt="a", max_tokens=40, ignore_eos=True)  # slow, yet no stall
