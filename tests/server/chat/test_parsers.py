import json
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from corelm.server.chat.parsers.base import OutputParser, Thinking
from corelm.server.chat.parsers.json_calls import HermesCalls, LlamaCalls


def call(arguments, name="f"):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def parse(text, cuts=(), thinking=Thinking.MAY_START, syntax=HermesCalls, **options):
    parser, merged = syntax(thinking, **options), []
    parts = [text[start:end] for start, end in pairwise([0, *cuts, len(text)])]
    for index, part in enumerate(parts):
        for piece in parser.feed(part, index == len(parts) - 1):
            if merged and merged[-1][0] == piece.kind != "call":
                merged[-1] = piece.kind, merged[-1][1] + piece.text
            else:
                merged.append((piece.kind, piece.text))
    return merged


TRICKY = '{"a": "}</tool_call>\\"{\\\\"}'
BARE, F = '{"name": "f", "arguments": {}}', [("call", "f"), ("arguments", "{}")]
CASES = [
    ("<think>\na\n\nb\n</think>\n\nc\n", {}, [("reasoning", "a\n\nb"), ("content", "c\n")]),
    ("<think>\ncut </thi", {}, [("reasoning", "cut </thi")]),
    ("<think>\n\n</think>\n\nc", {}, [("content", "c")]),
    (" <thin air <think>", {}, [("content", " <thin air <think>")]),
    ("a</think>b", {"thinking": Thinking.STARTED}, [("reasoning", "a"), ("content", "b")]),
    ("<think>a", {"thinking": Thinking.OFF}, [("content", "<think>a")]),
    (f"<think>{call('{}')}</think>", {}, [("reasoning", call("{}"))]),
    (call("{}"), {"syntax": OutputParser}, [("content", call("{}"))]),
    (
        "Sure.\n" + call("{}") + "\n" + call('{"a":{"b":[1]}}', "g"),
        {},
        [
            ("content", "Sure."),
            ("call", "f"),
            ("arguments", "{}"),
            ("call", "g"),
            ("arguments", '{"a":{"b":[1]}}'),
        ],
    ),
    (call("{}") + call("{}", "g"), {"one_call": True}, [("call", "f"), ("arguments", "{}")]),
    (call(TRICKY), {}, [("call", "f"), ("arguments", TRICKY)]),
    (call('"{\\"a\\": 1}"'), {}, [("call", "f"), ("arguments", '{"a": 1}')]),
    (
        '<tool_call>{"arguments": {"é": 1}, "name": "f"}</tool_call>',
        {},
        [("call", "f"), ("arguments", '{"é": 1}')],
    ),
    (
        call('{"a": {').replace("{}", "{") + call("{}", "g"),
        {},
        [("call", "f"), ("arguments", '{"a": {\n'), ("call", "g"), ("arguments", "{}")],
    ),
    (call("{}")[:-12] + "Done.", {}, [("call", "f"), ("arguments", "{}"), ("content", "Done.")]),
    ("<tool_call>no</tool_call>", {}, [("content", "<tool_call>no</tool_call>")]),
    (call('{"a": 1}')[:-17], {}, [("call", "f"), ("arguments", '{"a":')]),
    (
        '{"name": "f", "parameters": {}}',
        {"syntax": LlamaCalls},
        [("call", "f"), ("arguments", "{}")],
    ),
    ('{"name": "Ann"}', {"syntax": LlamaCalls}, [("content", '{"name": "Ann"}')]),
    ("<think>a\n" + call("{}"), {}, [("reasoning", "a"), *F]),
    ("a" + call("{}"), {"thinking": Thinking.STARTED}, [("reasoning", "a"), *F]),
    (f"<tool_call>[{BARE}, {BARE}]</tool_call>", {}, F + F),
    (f'<tool_call>{{"type": "function", "function": {BARE}}}', {}, F),
    ("<tool_call>[]</tool_call>", {}, [("content", "<tool_call>[]</tool_call>")]),
    (f"\n{BARE}", {"syntax": LlamaCalls}, F),
    (f"<|python_tag|>{BARE}; {BARE}", {"syntax": LlamaCalls}, F + F),
    (f'{{"type": "function", {BARE[1:]}', {"syntax": LlamaCalls}, F),
    ('{"parameters": {}, "name": "f"};' + BARE, {"syntax": LlamaCalls}, F + F),
    ("\n <b>", {"syntax": LlamaCalls}, [("content", "\n <b>")]),
]


@pytest.mark.parametrize(("text", "options", "expected"), CASES)
def test_known_output_cut_at_every_position(text, options, expected):
    for cut in range(len(text) + 1):
        assert parse(text, [cut], **options) == expected


FRAGMENTS = ["<think>", "</think>", "<tool_call>", "</tool_call>", call("{}"), call(TRICKY)]
FRAGMENTS += ['{"name": "f", "arguments": {', *'{}"\\<\n a']


@given(
    st.lists(st.sampled_from(FRAGMENTS), max_size=9).map("".join),
    st.sampled_from(Thinking),
    st.sampled_from([HermesCalls, LlamaCalls, OutputParser]),
)
def test_any_output_cut_at_every_position(text, thinking, syntax):
    whole = parse(text, (), thinking, syntax)
    assert parse(text, range(len(text)), thinking, syntax) == whole
    assert all(parse(text, [cut], thinking, syntax) == whole for cut in range(len(text)))


@given(st.dictionaries(st.text(), st.text() | st.dictionaries(st.text(), st.integers())))
def test_arguments_come_back(arguments):
    [_, (_, text)] = parse(call(json.dumps(arguments, ensure_ascii=False)))
    assert json.loads(text) == arguments
