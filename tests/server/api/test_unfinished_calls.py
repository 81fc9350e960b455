"""Thoughts, calls and answers that are cut off or damaged, on each API, streamed and whole."""

import pytest

from tests.checkpoints import thinking_tokenizer
from tests.server.api import test_anthropic
from tests.server.chat import test_tools
from tests.server.chat.test_parsers import call

FUNCTION = {"name": "f", "parameters": {"type": "object"}}
CALL = call('{"a": "b c"}')
[DOT] = thinking_tokenizer().encode(".", add_special_tokens=False)


def chat(client, max_tokens=300, **more):
    tools = [{"type": "function", "function": FUNCTION}]
    return test_tools.ask(client, more, tools=tools, max_tokens=max_tokens)


def responses(client, max_tokens=300, **more):
    """The status, then each item's type, status and text."""
    options = {"model": "tiny", "input": "Hi", "max_output_tokens": max_tokens, "extra_body": more}
    options["tools"] = [{"type": "function", "strict": False} | FUNCTION]
    *_, last = client.openai.responses.create(**options, stream=True)
    streamed, whole = (
        [response.status]
        + [
            (item.type, item.status, getattr(item, "arguments", None) or item.content[0].text)
            for item in response.output
        ]
        for response in (last.response, client.openai.responses.create(**options))
    )
    assert streamed == whole
    return whole


def messages(client, max_tokens=300, stop=(), **more):
    options = {"tools": [{"name": "f", "input_schema": FUNCTION["parameters"]}]} | more
    options |= {"thinking": test_anthropic.THINKING, "stop_sequences": [*stop]}
    message = test_anthropic.ask(client, max_tokens=max_tokens, **options)
    blocks = [
        (block.type, block.input if block.type == "tool_use" else getattr(block, block.type))
        for block in message.content
    ]
    return [message.stop_reason, *blocks]


def length(text):
    return len(thinking_tokenizer().encode(text, add_special_tokens=False))


THOUGHT = f"I could do\n{CALL}"


@pytest.mark.parametrize(
    "ending",
    [{"max_tokens": length(f"<think>{THOUGHT}")}, {"stop": ["."]}, {"stop_token_ids": [DOT]}],
)
def test_a_thought_that_is_cut_off_makes_no_call(thinker, think, ending):
    think(f"<think>{THOUGHT}. But that is wrong")
    assert chat(thinker, **ending)[:3] == (THOUGHT, "", [])
    assert [(kind, text) for kind, _, text in responses(thinker, **ending)[1:]] == [
        ("reasoning", THOUGHT)
    ]
    if "stop_token_ids" not in ending:
        assert messages(thinker, **ending)[1:] == [("thinking", THOUGHT)]


def test_a_thought_that_the_model_ends_with_a_call_makes_it(thinker, think):
    think(f"<think>{THOUGHT}")
    assert chat(thinker) == ("I could do", "", [("f", '{"a": "b c"}')], "tool_calls")
    assert messages(thinker) == ["tool_use", ("thinking", "I could do"), ("tool_use", {"a": "b c"})]


@pytest.mark.parametrize(
    "text", [call('{"a": "b\nc"}'), '<tool_call>{"name": "f", "arguments": {"a": "b\\nc"']
)
def test_arguments_are_mended(thinker, think, text):
    think(text)
    arguments = '{"a": "b\\nc"}'
    assert chat(thinker) == ("", "", [("f", arguments)], "tool_calls")
    assert responses(thinker) == ["completed", ("function_call", "completed", arguments)]
    assert messages(thinker) == ["tool_use", ("tool_use", {"a": "b\nc"})]


def test_broken_arguments_stay_text(thinker, think):
    think(text := call(arguments := '{"a": b c}'))
    assert chat(thinker) == ("", "", [("f", arguments)], "stop")
    assert responses(thinker) == ["completed", ("function_call", "incomplete", arguments)]
    assert messages(thinker) == ["end_turn", ("text", text)]


@pytest.mark.parametrize(
    ("ending", "reason"),
    [
        ({"max_tokens": length(CALL.partition(" c")[0])}, "max_tokens"),
        ({"stop": [" c"]}, "stop_sequence"),
    ],
)
def test_arguments_that_are_cut_off_stay_text(thinker, think, ending, reason):
    think(CALL)
    assert chat(thinker, **ending) == ("", "", [("f", '{"a": "b')], "length")
    assert responses(thinker, **ending) == [
        "incomplete",
        ("function_call", "incomplete", '{"a": "b'),
    ]
    assert messages(thinker, **ending) == [reason, ("text", CALL.partition(" c")[0])]


def test_a_stop_after_a_call_leaves_it_finished(thinker, think):
    think(CALL)
    assert chat(thinker, stop="</tool_call>") == ("", "", [("f", '{"a": "b c"}')], "tool_calls")


def test_a_call_too_many_stays_text(thinker, think):
    think(f"{CALL}\n{CALL}")
    assert responses(thinker, parallel_tool_calls=False)[2:] == [("message", "completed", CALL)]
    choice = {"type": "auto", "disable_parallel_tool_use": True}
    assert messages(thinker, tool_choice=choice)[1:] == [("tool_use", {"a": "b c"}), ("text", CALL)]


@pytest.mark.parametrize("ending", [{"stop": ["."]}, {"stop_token_ids": [DOT]}])
def test_an_answer_that_a_stop_cuts_short_is_not_finished(thinker, think, ending):
    think('{"a": 1.5}')
    wanted = {"type": "json_object"}
    assert chat(thinker, response_format=wanted, **ending) == ("", '{"a": 1', [], "length")
    assert responses(thinker, text={"format": wanted}, **ending)[0] == "incomplete"
    assert chat(thinker, structured_outputs={"regex": ".*"}, **ending)[3] == "stop"
