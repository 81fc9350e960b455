"""Bad input gets an error that says what to change, and harms no one."""

import math
import time

import pytest

from corelm.model.run.runner import Runner
from corelm.server.api.http.body_limits import MAX_BODY_BYTES
from tests.checkpoints import edit_weights
from tests.servers import open_request, threaded_server, undisturbed, user, wait_until

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
JSON = {"content-type": "application/json"}
BOTH_SIZES = "maximum context length is 512 tokens. However, your prompt has 619 tokens"


@pytest.mark.parametrize(
    ("param", "value"),
    [
        *(
            ("prompt", bad)
            for bad in (None, "", [], [[]], [-1], [300], [2**70], [1, "a"], [1.5], 7)
        ),
        ("prompt", "\ud83e"),
        ("prompt", ["a"] * 100000),
        ("prompt", "a" * 1000000),
        *(("temperature", bad) for bad in (math.nan, math.inf, -1, 2.5, "hot")),
        *(("stop", bad) for bad in ("", ["a"] * 100000, "a" * 5000, [1])),
        *(("max_tokens", bad) for bad in (0, -2, 1.5)),
        ("n", 100000000),
        ("n", 0),
        ("top_p", 0),
        ("top_k", -2),
        ("min_p", 2),
        ("repetition_penalty", 0),
        ("frequency_penalty", 3),
        ("seed", 2**64),
        ("logprobs", 21),
        ("stream_options", {"include_usage": True}),
        ("best_of", 3),
        ("use_beam_search", True),
        ("logit_bias", {"999999": 1}),
        ("stop_token_ids", [999999]),
        ("bad_words", ["a"] * 257),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_a_bad_field_is_named(client, param, value):
    body = {"prompt": "a", param: value} | ({"min_tokens": 2} if param == "stop_token_ids" else {})
    with undisturbed(client):
        assert client.refusal(COMPLETIONS, **body)["param"] == param


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "user", "contents": "a"}]}, "needs the field content"),
        ({"messages": user([{"type": "text", "content": "a"}])}, "needs the field text"),
        ({"messages": [{"content": "a"}]}, "messages.0.role"),
        ({"messages": user([{"type": "image_url", "image_url": {"url": "x"}}])}, "image_url"),
        ({"chat_template_kwargs": {"chat_template": "x"}}, "chat_template"),
        ({"chat_template_kwargs": {"tokenize": True}}, "tokenize"),
        ({"chat_template": "x"}, "chat_template"),
        ({"top_logprobs": 2}, "logprobs"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"add_generation_prompt": True, "continue_final_message": True}, "not both"),
        ({"messages": user("a" * 600), "stream": True}, BOTH_SIZES),
        ({"messages": user("a" * 600)}, BOTH_SIZES),
        ({"tools": [{"function": {"name": "f"}}] * 513}, "512"),
    ],
)
def test_bad_chat(client, body, named):
    assert named in client.refusal(CHAT, **{"messages": user("Hi")} | body)["message"]


def test_unknown_model_and_route(client):
    assert client.refusal(COMPLETIONS, 404, prompt="a", model="gpt")["param"] == "model"
    client.refusal("/v1/nothing", 404)
    client.refusal("/health", 405)


@pytest.mark.parametrize(
    "content", [b"", b"{", b"[]", b"null", b'{"prompt": "\xff"}', b"[" * 100000], ids=len
)
@pytest.mark.parametrize("headers", [JSON, {}])
def test_a_body_that_is_no_json_object(client, content, headers):
    with undisturbed(client):
        response = client.post(COMPLETIONS, content=content, headers=headers)
    assert (response.status_code, response.json()["error"]["code"]) == (400, 400)


def test_an_oversized_body(client):
    large = b" " * (MAX_BODY_BYTES + 1)
    for content in (large, iter([large])):
        with undisturbed(client):
            assert client.post(COMPLETIONS, content=content, headers=JSON).status_code == 413


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_leaves_is_aborted_running_or_queued(tiny, monkeypatch, stream):
    run, steps = Runner.run, []
    monkeypatch.setattr(Runner, "run", lambda *args: steps.append(time.sleep(0.2)) or run(*args))
    with threaded_server(tiny, {"api_key": ["key"]}, max_num_seqs=1) as client:
        client.headers["authorization"] = "Bearer key"
        scheduler = client.worker.engine.scheduler
        with open_request(client, stream=stream):
            wait_until(lambda: scheduler.running)
            with open_request(client, stream=stream):
                wait_until(lambda: scheduler.waiting)
            steps.clear()
            wait_until(lambda: not scheduler.waiting)
            assert scheduler.running and len(steps) <= 2
        steps.clear()
        wait_until(lambda: scheduler.pool.free == scheduler.pool.size)
        assert len(steps) <= 2


def test_nan_logits_fail_that_request_alone(tiny_copy):
    edit_weights(
        tiny_copy, lambda weights: weights["model.embed_tokens.weight"][299].fill_(math.nan)
    )
    with threaded_server(tiny_copy, max_num_seqs=2) as client:
        with undisturbed(client):
            assert "not finite" in client.refusal(COMPLETIONS, 500, prompt=[299] * 20)["message"]
        with undisturbed(client):
            assert client.chunks(COMPLETIONS, prompt=[299])[-1]["error"]["code"] == 500


def test_a_dead_engine_answers_open_requests(tiny, monkeypatch):
    with threaded_server(tiny) as client:
        monkeypatch.setattr("corelm.server.api.http.drain.NOTICE_SECONDS", 20)  # to look at it
        monkeypatch.setattr(Runner, "run", lambda *_: 1 / 0)
        client.refusal(COMPLETIONS, 500, prompt="a")
        client.refusal(COMPLETIONS, 503, prompt="a")
        assert client.get("/health").status_code == 503
