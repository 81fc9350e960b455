"""A request holds its memory until its last byte is sent, and no reply is given up for memory."""

import json
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from http.client import HTTPResponse

import pytest

from corelm.configs.machine import MIB
from corelm.model.sampling.adjustments import Biases
from corelm.server.api.http import reply_memory, scores_memory
from tests.servers import command_server, metric, open_request, threaded_server, wait_until

LARGE = {"n": 64, "logprobs": 20, "max_tokens": 120}  # over 2 MB of JSON


def narrow_request(client, **body):
    """The system buffers little for this client."""
    peer = open_request(client, **body)
    peer.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 128 << 10)
    return peer


@pytest.mark.parametrize("first_tokens", [1024, 2])
def test_replies_wait_for_memory_and_none_is_computed_twice(tiny, monkeypatch, first_tokens):
    monkeypatch.setattr(scores_memory, "FIRST_TOKENS", first_tokens)
    body = {"prompt": "a", "logprobs": 20, "max_tokens": 40, "ignore_eos": True, "temperature": 0}
    with threaded_server(tiny) as client, ThreadPoolExecutor(24) as pool:
        limits, peak = client.service.queue_limits, 0
        limits.most_bytes = 2 * MIB  # for about four such replies
        replies = [pool.submit(client.complete, **body) for _ in range(24)]
        while not all(reply.done() for reply in replies):
            peak = max(peak, limits.bytes)
            time.sleep(0.002)
        assert {reply.result()["usage"]["completion_tokens"] for reply in replies} == {40}
        assert metric(client, "generation_tokens_total") == 24 * 40
        assert MIB / 2 < peak <= limits.most_bytes


def test_a_reply_that_could_not_fit_never_begins_or_ends_where_memory_does(tiny):
    with threaded_server(tiny) as client:
        client.service.queue_limits.most_bytes = MIB
        client.refusal("/v1/completions", 413, prompt="a", logprobs=20, max_tokens=200)
        assert metric(client, "generation_tokens_total") == 0
        [choice] = client.chat(logprobs=True, top_logprobs=20, ignore_eos=True)["choices"]
        assert (choice["finish_reason"], len(choice["logprobs"]["content"])) == ("length", 24)


def test_a_finished_reply_counts_until_it_is_read(client):
    limits, before = client.service.queue_limits, metric(client, "request_success_total")
    with narrow_request(client, **LARGE) as peer:
        (response := HTTPResponse(peer)).begin()
        assert metric(client, "request_success_total") == before + 64
        time.sleep(0.2)
        assert limits.requests == 1 and limits.bytes > response.length > 2 * MIB
        assert len(json.loads(response.read())["choices"]) == 64
        wait_until(lambda: limits.requests == limits.bytes == 0)


def test_a_finished_reply_is_sent_whole_after_sigterm(tiny, tmp_path):
    with (
        command_server(tmp_path / "log", "serve", tiny, "--enforce-eager") as client,
        narrow_request(client, **LARGE) as peer,
    ):
        (response := HTTPResponse(peer)).begin()
        client.process.send_signal(signal.SIGTERM)
        time.sleep(4)  # longer than a server with no open request stays
        assert len(json.loads(response.read())["choices"]) == 64
        assert client.process.wait(10) == 0


def test_slow_readers_give_up_their_quota_and_count_as_memory(tiny):
    body = {"stream": True, "logprobs": 20, "max_tokens": 1000, "seed": 1}
    with threaded_server(tiny, max_num_seqs=2) as client, ExitStack() as stack:
        peers = [stack.enter_context(narrow_request(client, **body)) for _ in range(2)]
        groups = client.worker.engine.scheduler.groups
        wait_until(lambda: sum(group.is_held for group in [*groups.values()]) == 2)
        wait_until(lambda: client.service.queue_limits.bytes > 2 * reply_memory.UNREAD_BYTES)
        client.timeout = 10
        client.complete(prompt="b", max_tokens=1)
        texts = []
        for response in map(HTTPResponse, peers):
            response.begin()
            lines = [line[6:] for line in response.read().splitlines() if b"{" in line]
            texts.append([json.loads(line)["choices"][0]["logprobs"] for line in lines])
        assert len(texts[0]) == 1000 and texts[0] == texts[1]


def test_logit_bias_is_built_once_off_the_engines_thread_and_counted(client, monkeypatch):
    builders, build = [], Biases.__init__

    def watched(biases, given, *more):
        builders.extend([threading.current_thread()] * bool(given))
        build(biases, given, *more)

    monkeypatch.setattr(Biases, "__init__", watched)
    body = {"prompt": "a", "max_tokens": 2, "return_token_ids": True}
    bias = dict.fromkeys(range(250), -1) | {7: 100}
    reply = client.complete(n=64, logit_bias=bias, **body)
    assert [choice["token_ids"] for choice in reply["choices"]] == [[7, 7]] * 64
    assert len(builders) == 1 and builders[0] is not client.worker._thread
    monkeypatch.setattr(client.service.queue_limits, "most_bytes", 48 << 10)
    client.complete(user="a" * len(json.dumps(bias)), **body)
    client.refusal("/v1/completions", 413, logit_bias=bias, **body)
