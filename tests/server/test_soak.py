"""Good, bad and abandoned requests at once, on a small cache."""

import gc
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from corelm.server.api.http.queue_limits import Ticket
from corelm.server.api.http.reply import Reply
from corelm.server.engine.request import EngineRequest, Event
from corelm.server.engine.sequence import SequenceState
from tests.checkpoints import TINY_BLOCK_BYTES
from tests.servers import (
    command_server,
    metric,
    open_request,
    resident_mib,
    threaded_server,
    wait_until,
)

CLIENTS = 12
CACHE_BYTES = 24 * TINY_BLOCK_BYTES  # one request can need 8
BAD = [
    {"prompt": [-1]},
    {"prompt": "a" * 999},
    {"n": 10**8},
    {"structured_outputs": {"regex": "("}},
]
OPTIONS = [
    {"temperature": 0},
    {"n": 3, "top_k": 20},
    {"stop": ["e", "ab"], "repetition_penalty": 1.2},
    {"echo": True, "top_p": 0.8},
    {"structured_outputs": {"regex": "[a-f ]{20,60}"}},
]


def good_body(rng):
    prompt = rng.choice("xy") * rng.randrange(100) + str(rng.random())
    body = {"prompt": prompt, "max_tokens": rng.randint(1, 120), "seed": rng.randrange(1000)}
    return body | {"logprobs": 1, "return_token_ids": True} | rng.choice(OPTIONS)


def act(client, rng, solo):
    body, expected = rng.choice(solo)
    kind = rng.choice(["whole", "whole", "streamed", "bad", "abandoned"])
    if kind == "whole":
        assert client.complete(**body)["choices"] == expected
    elif kind == "streamed":
        texts = [""] * len(expected)
        for [choice] in (chunk["choices"] for chunk in client.chunks("/v1/completions", **body)):
            texts[choice["index"]] += choice["text"]
        assert texts == [choice["text"] for choice in expected]
    elif kind == "bad":
        client.refusal("/v1/completions", **body | rng.choice(BAD))
    else:
        with open_request(client, **body, stream=rng.random() < 0.5):
            time.sleep(rng.random() ** 3 / 5)
    return kind


def load(client, solo, seconds, seed):
    end = time.monotonic() + seconds

    def one_client(number):
        rng, done = random.Random(f"{seed} {number}"), Counter()
        while time.monotonic() < end:
            done[act(client, rng, solo)] += 1
        return done

    with ThreadPoolExecutor(CLIENTS) as pool:
        return sum(pool.map(one_client, range(CLIENTS)), Counter())


def soak(client, bodies, seconds, after_each_fifth=lambda: None):
    """Every good request must equal its solo run."""
    rng, done = random.Random(0), Counter()
    solo = [(b, client.complete(**b)["choices"]) for b in (good_body(rng) for _ in range(bodies))]
    for part in range(5):
        done += load(client, solo, seconds / 5, part)
        after_each_fifth()
    wait_until(lambda: metric(client, "kv_cache_usage_perc") == 0)
    preemptions = metric(client, "num_preemptions_total")
    print(f"{dict(done)}, {preemptions} preemptions")
    assert len(done) == 4 and preemptions > 0


def request_objects():
    gc.collect()
    kinds = EngineRequest, SequenceState, Event, Reply, Ticket
    return {id(thing): thing for thing in gc.get_objects() if issubclass(type(thing), kinds)}


def test_nothing_of_a_request_outlives_it(tiny, caplog):
    earlier = request_objects()
    with threaded_server(tiny, max_model_len=256, kv_cache_memory_bytes=CACHE_BYTES) as client:
        soak(client, bodies=30, seconds=5)
        limits = client.service.queue_limits
        wait_until(lambda: limits.requests == limits.bytes == 0)
    # `client` still holds the engine and the service, and so whatever they have kept.
    left = [type(thing).__name__ for key, thing in request_objects().items() if key not in earlier]
    assert not Counter(left)
    assert "Traceback" not in caplog.text


@pytest.mark.long
def test_memory_is_flat_for_20_minutes(tiny, tmp_path):
    flags = ["--enforce-eager", "--max-model-len", 256, "--kv-cache-memory-bytes", CACHE_BYTES]
    with command_server(tmp_path / "log", "serve", tiny, *flags) as client:
        memory = []
        soak(client, 300, 1200, lambda: memory.append(round(resident_mib(client.process.pid), 1)))
    print(f"MiB after each fifth: {memory}")
    assert memory[-1] < memory[0] + 16
    assert "Traceback" not in (tmp_path / "log").read_text()
