"""Anthropic's Messages, through its own package."""

import json

import anthropic
import pytest

from tests.server.chat.test_tools import CALLS, Weather
from tests.servers import threaded_server, user

TOOLS = [
    {"name": "weather", "input_schema": Weather.model_json_schema()},
    {"name": "clock", "input_schema": {"type": "object"}},
]
THINKING = {"type": "enabled", "budget_tokens": 1024}


def messages_of(client, key="none"):
    return anthropic.Anthropic(base_url=str(client.base_url), api_key=key, max_retries=0).messages


def ask(client, **options):
    """The message, whose blocks and ending must be the same whole and streamed."""
    options = {"model": "tiny", "max_tokens": 4000, "messages": user("Hi")} | options
    whole = messages_of(client).create(**options, extra_body={"seed": 0})
    with messages_of(client).stream(**options, extra_body={"seed": 0}) as stream:
        streamed = stream.get_final_message()
    assert essence(streamed) == essence(whole)
    return whole


def essence(message):
    fields = {"type", "text", "thinking", "name", "input"}
    blocks = [[*block.model_dump(include=fields).values()] for block in message.content]
    return blocks, message.stop_reason, message.stop_sequence, message.usage.output_tokens


def test_a_round_of_thinking_and_tool_use(thinker, think, requests):
    think(f"<think>Hm.</think>Let me see.\n{CALLS}")
    first = ask(thinker, tools=TOOLS, thinking=THINKING)
    thought, text, weather, clock = first.content
    assert (thought.thinking, text.text, first.stop_reason) == ("Hm.", "Let me see.", "tool_use")
    assert (weather.name, weather.input, clock.input) == ("weather", {"city": "Oslo"}, {})
    results = [
        {
            "type": "tool_result",
            "tool_use_id": weather.id,
            "content": [{"type": "text", "text": "9"}],
        },
        {"type": "tool_result", "tool_use_id": clock.id, "content": "stuck", "is_error": True},
        {"type": "text", "text": "Thanks"},
    ]
    think("Nine.")
    history = [*user("Hi"), {"role": "assistant", "content": first.content}, *user(results)]
    last = ask(thinker, tools=TOOLS, messages=history, thinking=THINKING)
    assert (last.content[0].text, last.stop_reason) == ("Nine.", "end_turn")
    prompt = thinker.prompt_text(requests[-1])
    assert prompt.startswith(
        "(weather)(clock)[user]Hi[assistant]<think>Hm.</think>Let me see.<tool_call>"
    )
    assert prompt.endswith("[tool]9[tool]Error: stuck[user]Thanks[assistant]")


def test_a_coding_agents_system_prompt_is_cached_and_counted(thinker, think):
    think("Yes.")
    usages = []
    for checksum in "ab":
        texts = f"x-anthropic-billing-header: cch={checksum};", "You write code. " * 9
        system = [
            {"type": "text", "text": t, "cache_control": {"type": "ephemeral"}} for t in texts
        ]
        tools = [*TOOLS, {"type": "web_search_20250305", "name": "web_search"}]
        options = {"model": "tiny", "messages": user("Hi"), "system": system, "tools": tools}
        usages.append(messages_of(thinker).create(max_tokens=9, **options).usage)
    total = messages_of(thinker).count_tokens(**options).input_tokens
    assert [usage.input_tokens + usage.cache_read_input_tokens for usage in usages] == [total] * 2
    assert usages[1].input_tokens <= 32 < usages[0].input_tokens


def test_endings_and_a_prefilled_reply(thinker, think, requests):
    think("one two")
    assert essence(ask(thinker, stop_sequences=["tw"]))[:3] == (
        [["one ", "text"]],
        "stop_sequence",
        "tw",
    )
    assert ask(thinker, max_tokens=2).stop_reason == "max_tokens"
    ask(thinker, messages=[*user("Hi"), {"role": "assistant", "content": "Sure,"}])
    assert thinker.prompt_text(requests[-1]).endswith("[assistant]Sure,")


def test_forced_tools_and_formats(thinker):
    [call] = ask(thinker, tools=TOOLS, tool_choice={"type": "tool", "name": "weather"}).content
    assert Weather.model_validate(call.input)
    choice = {"type": "any", "disable_parallel_tool_use": True}
    assert ask(thinker, tools=TOOLS[:1], tool_choice=choice).stop_reason == "tool_use"
    schema = Weather.model_json_schema() | {"additionalProperties": False}
    [text] = ask(
        thinker, output_config={"format": {"type": "json_schema", "schema": schema}}
    ).content
    assert Weather.model_validate(json.loads(text.text))


def test_the_key_and_the_shape_of_errors(tiny):
    image = {"type": "image", "source": {"type": "url", "url": "cat.png"}}
    with threaded_server(tiny, {"api_key": ["secret"]}) as client:
        good = {"model": "tiny", "max_tokens": 1, "messages": user("Hi")}
        assert messages_of(client, "secret").create(**good).role == "assistant"
        for key, changes, kind, word in (
            ("wrong", {}, "authentication_error", "x-api-key"),
            ("secret", {"model": "other"}, "not_found_error", "'tiny'"),
            ("secret", {"max_tokens": -5}, "invalid_request_error", "max_tokens"),
            ("secret", {"messages": user([image])}, "invalid_request_error", "image"),
        ):
            with pytest.raises(anthropic.APIStatusError) as caught:
                messages_of(client, key).create(**good | changes)
            body = caught.value.body
            assert (body["type"], body["error"]["type"]) == ("error", kind)
            assert word in body["error"]["message"]
