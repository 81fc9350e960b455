"""Reasoning and tool calls through the SDK. Unscripted, the random model obeys only grammars."""

import json
from typing import Literal

import openai
import pydantic
import pytest
from transformers import AutoTokenizer

from corelm.server.text.pretrained import load_pretrained
from tests.checkpoints import THINKING_TEMPLATE, byte_tokenizer
from tests.servers import threaded_server, user

PATH = "/v1/chat/completions"
OFF = {"chat_template_kwargs": {"enable_thinking": False}}


class Weather(pydantic.BaseModel):
    city: Literal["Oslo", "Zürich"]


TOOLS = [
    {
        "type": "function",
        "function": {"name": "weather", "parameters": Weather.model_json_schema()},
    },
    {"type": "function", "function": {"name": "clock"}},
]
CALLS = (
    '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>\n'
    '<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>'
)
BOTH = [("weather", '{"city": "Oslo"}'), ("clock", "{}")]


@pytest.fixture(scope="module")
def plain(tiny):
    """Its template has no tools, and its context has room for our prompt about them."""
    with threaded_server(tiny) as client:
        yield client


def ask(client, extra_body=None, **options):
    """The reply's essence, which must be the same whole and streamed."""
    options |= {"model": "tiny", "messages": user("Hi"), "seed": 0, "extra_body": extra_body}
    options.setdefault("max_tokens", 300)
    [whole] = client.openai.chat.completions.create(**options).choices
    calls = [(c.function.name, c.function.arguments) for c in whole.message.tool_calls or ()]
    assert len({call.id for call in whole.message.tool_calls or ()}) == len(calls)
    essence = whole.message.reasoning or "", whole.message.content or "", calls, whole.finish_reason
    reasoning, content, streamed = "", "", {}
    for chunk in client.openai.chat.completions.create(**options, stream=True):
        [choice] = chunk.choices
        reasoning += getattr(choice.delta, "reasoning", "")
        content += choice.delta.content or ""
        for call in choice.delta.tool_calls or ():
            name, arguments = streamed.get(call.index, (call.function.name, ""))
            streamed[call.index] = name, arguments + call.function.arguments
    assert (reasoning, content, [*streamed.values()], choice.finish_reason) == essence
    return essence


@pytest.mark.parametrize(
    ("output", "options", "expected"),
    [
        ("<think>\nHm.\n</think>\n\nYes.", {}, ("Hm.", "Yes.", [], "stop")),
        ("<think>\nLet me see", {"max_tokens": 8}, ("Let me", "", [], "length")),
        ("Yes.", {"extra_body": OFF}, ("", "Yes.", [], "stop")),
        ("<think>a", {"reasoning_effort": "none"}, ("", "<think>a", [], "stop")),
        ("<think>a</think>b", {"extra_body": {"include_reasoning": False}}, ("", "b", [], "stop")),
        (
            "a</think>b",
            {"extra_body": {"chat_template_kwargs": {"opening": "<think>\n"}}},
            ("a", "b", [], "stop"),
        ),
        (f"<think>a</think>\n\n{CALLS}", {"tools": TOOLS}, ("a", "", BOTH, "tool_calls")),
        (CALLS, {"tools": TOOLS, "tool_choice": "required"}, ("", "", BOTH, "tool_calls")),
        (
            CALLS,
            {"tools": TOOLS, "parallel_tool_calls": False},
            ("", CALLS[CALLS.rindex("<tool_call>") :], BOTH[:1], "tool_calls"),
        ),
        (CALLS, {"tools": TOOLS, "max_tokens": 39}, ("", "", [("weather", '{"ci')], "length")),
    ],
)
def test_scripted_replies(thinker, think, output, options, expected):
    think(output)
    assert ask(thinker, **options) == expected


@pytest.mark.parametrize("server", ["thinker", "plain"])
def test_forced_calls_are_valid_by_grammar(request, server):
    client = request.getfixturevalue(server)
    named = {"type": "function", "function": {"name": "weather"}}
    _, _, [(name, arguments)], finish = ask(
        client, OFF, tools=TOOLS[:1], tool_choice=named, stop="\n"
    )
    assert (name, finish) == ("weather", "stop") and Weather.model_validate_json(arguments)
    options = {"tools": TOOLS[1:], "tool_choice": "required", "parallel_tool_calls": False}
    assert ask(client, OFF, **options) == ("", "", [("clock", "{}")], "tool_calls")


@pytest.mark.parametrize("server", ["thinker", "plain"])
def test_a_strict_tool_is_enforced_but_not_forced(request, script, server):
    client = request.getfixturevalue(server)
    tokenizer = load_pretrained(client.worker.engine.validator.tokenizer.folder)
    tools = [openai.pydantic_function_tool(Weather, name="weather")]
    script("Plain <b>words</b>.", tokenizer)
    assert ask(client, tools=tools)[1] == "Plain <b>words</b>."
    script('Hm.\n<tool_call>\n{"name": "weather", "arguments": {"town": 1}}', tokenizer)
    _, content, [(_, arguments)], _ = ask(client, tools=tools, parallel_tool_calls=False)
    assert content == "Hm." and Weather.model_validate_json(arguments)


def test_a_schema_that_lists_only_some_properties_stays_open(thinker, think):
    think(CALLS.split("\n<tool_call>")[0])
    schema = {"properties": {}, "allOf": [Weather.model_json_schema()]}
    tools = [{"type": "function", "function": {"name": "weather", "parameters": schema}}]
    assert ask(thinker, tools=tools, tool_choice="required")[2] == BOTH[:1]


def test_a_full_round_of_tool_use(thinker, think, requests):
    think(f"<think>a</think>{CALLS}")
    messages, create = user("Hi"), thinker.openai.chat.completions.create
    message = create(model="tiny", messages=messages, tools=TOOLS).choices[0].message
    results = [{"role": "tool", "tool_call_id": c.id, "content": "9"} for c in message.tool_calls]
    think("Nine.")
    reply = create(model="tiny", messages=[*messages, message, *results], tools=TOOLS)
    assert reply.choices[0].message.content == "Nine."
    assert thinker.prompt_text(requests[1]) == (
        "(weather)(clock)[user]Hi[assistant]<think>a</think>"
        '<tool_call>{"name": "weather", "arguments": {"city": "Oslo"}}</tool_call>'
        '<tool_call>{"name": "clock", "arguments": {}}</tool_call>[tool]9[tool]9[assistant]'
    )


def history(arguments):
    call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": arguments}}
    return [
        *user("Hi"),
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "9"},
    ]


def test_a_template_without_tools_still_sees_them(client):
    messages = [{"role": "developer", "content": "Be brief."}, *history('{"city":"Oslo"}')]
    messages.append({"role": "assistant", "content": [{"type": "refusal", "refusal": "No."}]})
    messages.append({"role": "function", "name": "weather", "content": "8"})
    tokens = client.ok("/tokenize", messages=messages, tools=TOOLS[1:])["tokens"]
    prompt = client.ok("/detokenize", tokens=tokens)["prompt"]
    assert prompt.startswith("<s>[system]Be brief.\n\nYou are a helpful") and "clock(): " in prompt
    call = '[{"name": "weather", "arguments": {"city": "Oslo"}}]'
    assert (
        f"[assistant]<tool_call>{call}</tool_call></s>[user]The function weather returned: 9"
        in prompt
    )
    assert "[assistant]No.</s>[user]The function weather returned: 8" in prompt


@pytest.mark.parametrize("server", ["thinker", "plain"])
def test_no_call_is_written_under_tool_choice_none(request, script, server):
    client = request.getfixturevalue(server)
    script(f"Well.\n{CALLS}", load_pretrained(client.worker.engine.validator.tokenizer.folder))
    _, content, calls, _ = ask(client, tools=TOOLS, tool_choice="none")
    assert content.startswith("Well.") and "<tool_call>" not in content and not calls


def test_special_marks_reach_the_parser_and_stop_strings(tiny_copy, script):
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(
        ["<think>", "</think>", "<tool_call>", "</tool_call>"], special_tokens=True
    )
    tokenizer.chat_template = THINKING_TEMPLATE
    tokenizer.save_pretrained(tiny_copy)
    with threaded_server(tiny_copy) as client:
        script(f"<think>a</think>{CALLS}", tokenizer)
        assert ask(client, tools=TOOLS) == ("a", "", BOTH, "tool_calls")
        script("a</tool_call>b<tool_call>c", tokenizer)
        assert ask(client, stop="<tool_call>") == ("", "ab", [], "stop")
        assert ask(client, stop="<tool_call>user") == ("", "abc", [], "stop")


def test_keywords_that_narrow_nothing_are_served(thinker, think):
    think(CALLS)
    free = {"type": "object", "propertyNames": {"type": "string"}}
    listed = {"type": "array", "uniqueItems": False}
    schema = free | {"properties": {"a": {"anyOf": [free, listed]}}}
    tools = [*TOOLS, {"type": "function", "function": {"name": "other", "parameters": schema}}]
    assert ask(thinker, tools=tools, tool_choice="required")[2] == BOTH


def test_qwen3s_own_template_and_tokens(tiny_qwen3, script):
    tokenizer = AutoTokenizer.from_pretrained(tiny_qwen3)
    known = history({"city": "Zürich"})
    expected = tokenizer.apply_chat_template(known, tools=TOOLS, add_generation_prompt=True)
    with threaded_server(tiny_qwen3) as client:
        sent = history(json.dumps({"city": "Zürich"}))
        assert client.ok("/tokenize", messages=sent, tools=TOOLS)["tokens"] == expected["input_ids"]
        thought = [*user("Hi"), {"role": "assistant", "content": "<think>\nFirst,"}]
        tokens = client.ok("/tokenize", messages=thought, continue_final_message=True)["tokens"]
        assert tokenizer.decode(tokens).endswith("<|im_start|>assistant\n<think>\nFirst,")
        script(f"<think>\nHm.\n</think>\n\n{CALLS}", tokenizer)
        for choice in ("auto", "required"):
            assert ask(client, tools=TOOLS, tool_choice=choice) == ("Hm.", "", BOTH, "tool_calls")


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": {"function": {"name": "x"}}}, "tool_choice"),
        (
            {"tools": TOOLS, "tool_choice": "required", "response_format": {"type": "json_object"}},
            "drop",
        ),
        ({"tools": [{"type": "custom", "custom": {"name": "x"}}]}, "custom"),
        ({"tools": [{"type": "function", "function": {}}]}, "name"),
        ({"functions": [{"name": "x"}]}, "functions"),
        ({"messages": [{"role": "narrator", "content": "a"}]}, "narrator"),
    ],
)
def test_refusals(thinker, body, named):
    assert named in thinker.refusal(PATH, **{"messages": user("Hi")} | body)["message"]
