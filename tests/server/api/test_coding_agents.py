"""What keeps an agent's conversation going: its history, long waits, overflows and the log."""

import json
import logging
import re
import time

import anthropic
import pytest

from corelm.model.run.runner import Runner
from corelm.server.api.anthropic import reply
from corelm.server.api.http import event_stream, request_log
from tests.servers import user

CHAT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"
NOTE = "[Left out here: an image. You can read only text.]"
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
IMAGE_URL = {"type": "image_url", "image_url": {"url": "data:,"}}
USE = {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "f", "input": {}}]}
CALL = {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "f"}}]}
SAID = {"role": "assistant", "content": "Yes"}


def result(*blocks):
    return user([{"type": "tool_result", "tool_use_id": "1", "content": [*blocks]}])


def body_for(path, history, **more):
    limit = "max_output_tokens" if path == RESPONSES else "max_tokens"
    return {"input" if path == RESPONSES else "messages": history, limit: 1} | more


def post(client, path, history, **more):
    return client.post(path, content=json.dumps(body_for(path, history, **more)))


def events(response):
    return [json.loads(line[6:]) for line in response.text.splitlines() if line[:7] == "data: {"]


@pytest.mark.parametrize(
    ("path", "history", "shown"),
    [
        (MESSAGES, [*user("a"), USE, *result(IMAGE)], NOTE),
        (MESSAGES, user([IMAGE, *[{"type": "text", "text": t} for t in ("Look", "Why?")]]), NOTE),
        (MESSAGES, [*user([IMAGE]), SAID, *user("b")], NOTE),
        (MESSAGES, [*user("a"), USE, *user([*result()[0]["content"], IMAGE])], NOTE),
        (MESSAGES, user([{"type": "document", "source": {"type": "text", "data": "xyz"}}]), "xyz"),
        (
            MESSAGES,
            [*user("a"), SAID | {"content": [{"type": "new", "content": {"a": 1}}]}, *user("b")],
            "type 'new'",
        ),
        (MESSAGES, [*user("a"), USE, *result({"type": "text", "text": "a\ud83e"})], "a\ufffd"),
        (
            MESSAGES,
            user([{"type": "text", "text": "a"}, IMAGE, {"type": "text", "text": "b"}]),
            NOTE,
        ),
        (MESSAGES, [*user([{"type": "new", "id": 1, "content": [{}]}]), SAID, *user("b")], "'new'"),
        (
            MESSAGES,
            user([{"type": "document", "source": {"type": "content", "content": "xyz"}}]),
            "xyz",
        ),
        (
            RESPONSES,
            [{"type": "shell_call_output", "output": [{"stdout": ""}]}],
            "shell_call_output",
        ),
        (CHAT, [*user("a"), CALL, {"role": "tool"}, *user([IMAGE_URL]) * 2], NOTE),
        (CHAT, [*user([IMAGE_URL]), SAID, *user("b")], NOTE),
        (CHAT, [*user("a"), CALL, {"role": "tool", "content": [IMAGE_URL]}], NOTE),
        (CHAT, [*user("a"), CALL, {"role": "tool", "content": None}, *user([IMAGE_URL])], NOTE),
        (CHAT, [*user("a"), {"role": "assistant", "audio": {"id": "1"}}, *user("b")], "recording"),
        (RESPONSES, [{"type": "function_call_output", "output": [{"type": "input_image"}]}], NOTE),
        (RESPONSES, [{"type": "custom_tool_call", "name": "f", "input": "xyz"}, *user("b")], "xyz"),
        (RESPONSES, [{"type": "web_search_call", "action": {}}, *user("b")], "web_search_call"),
    ],
)
def test_nothing_in_a_history_ends_the_conversation(thinker, requests, path, history, shown):
    response = post(thinker, path, history)
    assert response.status_code == 200, response.text
    assert shown in thinker.prompt_text(requests[0])


@pytest.mark.parametrize(("path", "image"), [(MESSAGES, IMAGE), (CHAT, IMAGE_URL)])
def test_an_image_in_the_users_last_turn_is_refused(thinker, path, image):
    history = [*user("a"), SAID, *user([image]), {"role": "system", "content": "b"}]
    assert "remove the image" in post(thinker, path, history).json()["error"]["message"]


def test_a_deferred_tool_shows_where_it_is_found_and_can_be_called(thinker, think, requests):
    tools = [{"name": "f"}, {"name": "late", "description": "Rare.", "defer_loading": True}]
    think('<tool_call>{"name": "late", "arguments": {}}</tool_call>')
    post(thinker, MESSAGES, user("a"), tools=tools[:1])
    history = [*user("a"), USE, *result({"type": "tool_reference", "tool_name": "late"})]
    [call] = post(thinker, MESSAGES, history, tools=tools, max_tokens=99).json()["content"]
    before, after = map(thinker.prompt_text, requests)
    assert call["name"] == "late" and after.startswith(before.partition("[assistant]")[0])
    assert after.index("Rare.") > after.index("[tool]")
    searched = [*tools, {"type": "tool_search_tool_regex_20251119"}]
    post(thinker, MESSAGES, user("a"), tools=searched)
    assert "(late)" in thinker.prompt_text(requests[-1])


@pytest.fixture
def slow_prefill(monkeypatch):
    run = Runner.run
    monkeypatch.setattr(Runner, "run", lambda *args: time.sleep(0.3) or run(*args))
    monkeypatch.setattr(event_stream, "MOST_SILENT_SECONDS", 0.1)
    monkeypatch.setattr(request_log, "PROGRESS_SECONDS", 0.1)


@pytest.mark.parametrize(
    ("path", "opening", "sign"),
    [
        (MESSAGES, "message_start", '"type":"ping"'),
        (RESPONSES, "response.created", '"type":"response.in_progress"'),
        (CHAT, '"role":"assistant"', '"delta":{}'),
        ("/v1/completions", ": waiting", ": waiting"),
    ],
)
def test_a_stream_opens_at_once_and_is_never_silent(client, slow_prefill, path, opening, sign):
    body = body_for(path, user("a" * 480), stream=True, prompt="a" * 480)
    del body["prompt" if "v1/c" not in path or path == CHAT else "messages"]
    with client.stream("POST", path, json=body) as response:
        lines = (line for line in response.iter_lines() if line[:5] == "data:" or line[:1] == ":")
        first, *waiting = (next(lines) for _ in range(4))
        assert not client.worker.engine.is_idle
    assert opening in first and all(sign in line for line in waiting)


def test_the_sdk_takes_the_cached_tokens_from_the_end_of_a_stream(
    client, slow_prefill, monkeypatch
):
    monkeypatch.setattr(reply, "PINGS_PER_DELTA", 2)
    sdk = anthropic.Anthropic(base_url=str(client.base_url), api_key="none")
    for _ in range(2):
        with sdk.messages.stream(model="tiny", max_tokens=1, messages=user("b" * 60)) as stream:
            assert [event.type for event in stream][:2] == ["message_start", "message_delta"]
            usage = stream.get_final_message().usage
    assert (usage.input_tokens, usage.cache_read_input_tokens) == (15, 64)


@pytest.mark.parametrize("path", [CHAT, MESSAGES, RESPONSES])
def test_max_tokens_above_the_context_is_cut(client, script, path):
    script("a" * 99)
    limits = {"max_output_tokens" if path == RESPONSES else "max_tokens": 32000}
    usage = post(client, path, user("a" * 480), **limits).json()["usage"]
    assert usage.get("output_tokens", usage.get("completion_tokens")) == 13


@pytest.mark.parametrize("length", [600, 200_000])
def test_an_overflow_has_each_apis_words(client, length):
    history = user("a" * length)
    message = post(client, MESSAGES, history, stream=True).json()["error"]["message"]
    [count] = re.fullmatch(r"prompt is too long: (\d+) tokens > 511 maximum", message).groups()
    assert 0.9 * length < int(count) < 1.1 * length
    for path in (CHAT, RESPONSES):
        error = post(client, path, history).json()["error"]
        assert error["code"] == "context_length_exceeded"
        assert error["message"].startswith("This model's maximum context length is 512 tokens.")
    last = events(post(client, RESPONSES, history, stream=True))[-1]
    assert last["type"] == "response.failed"
    assert last["response"]["error"]["code"] == "context_length_exceeded"


def test_the_log_tells_of_each_request(client, slow_prefill, caplog):
    caplog.set_level(logging.INFO, "corelm")
    for _ in range(2):
        post(client, MESSAGES, user("c" * 480), max_tokens=2, context_management={"edits": []})
    post(client, CHAT, [{"role": "a\nb", "content": ""}])
    client.get("/health")
    client.get("/version?key=secret")
    time.sleep(0.1)
    for pattern in (
        r'"POST /v1/messages HTTP/1.1" has read \d+ of 499 prompt tokens\n',
        r'" 200 499 tokens in, 0 cached, [\d.]+ s, \d+/s; 2 out, [\d.]+/s; length\n',
        r'" 200 499 tokens in, 480 cached',
        r'" 400 "the role \'a\\\\nb\' is unknown',
        r'"GET /version HTTP/1.1" 200\n',
    ):
        assert re.search(pattern, caplog.text)
    assert caplog.text.count("Ignoring") == 1 and "/health" not in caplog.text
