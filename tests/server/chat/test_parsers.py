import json
import time
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from corelm.server.chat.parsers.base import OutputParser, Thinking
from corelm.server.chat.parsers.harmony import HarmonyCalls
from corelm.server.chat.parsers.json_calls import HermesCalls, LlamaCalls
from corelm.server.chat.parsers.list_calls import GraniteCalls, MistralCalls, PhiCalls
from corelm.server.chat.parsers.registry import CALL_PARSERS
from corelm.server.chat.parsers.xml_calls import XmlCalls

# Harmony has no marks for a call alone.
SYNTAXES = [
    OutputParser,
    *(p for p in dict.fromkeys(CALL_PARSERS.values()) if p is not HarmonyCalls),
]
FUNCTION = {"name": "f", "parameters": {"properties": {"a": {"type": "string"}}}}


def call(arguments, name="f"):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def parse(
    text,
    cuts=(),
    thinking=Thinking.MAY_START,
    syntax=HermesCalls,
    is_cut=False,
    streams_calls=True,
    **options,
):
    parser, merged = syntax(thinking, **options), []
    parser.streams_calls = streams_calls
    parts = [text[start:end] for start, end in pairwise([0, *cuts, len(text)])]
    for index, part in enumerate(parts):
        is_last = index == len(parts) - 1
        for piece in parser.feed(part, is_last, is_last and is_cut):
            if merged and merged[-1][0] == piece.kind != "call":
                merged[-1] = piece.kind, merged[-1][1] + piece.text
            else:
                merged.append((piece.kind, piece.text))
    return merged


TRICKY = '{"a": "}</tool_call>\\"{\\\\"}'
BARE, F = '{"name": "f", "arguments": {}}', [("call", "f"), ("arguments", "{}")]
OPEN, UNFINISHED = '<tool_call>{"name": "f", "arguments": {"a": [1', ("unfinished", "")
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
    (f"```xml\n{call('{}')}\n```", {}, [("content", "```xml"), *F, ("content", "```")]),
    (f"See:\n```\na\n```\n{call('{}')}", {}, [("content", "See:\n```\na\n```"), *F]),
    (f"```a```\n{call('{}')}", {}, [("content", "```a```"), *F]),
    (call("{}") + call("{}", "g"), {"one_call": True}, [*F, ("content", call("{}", "g"))]),
    (f"<tool_call>[{BARE}, {BARE}]", {"one_call": True}, [*F, ("content", BARE + "]")]),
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
        [("call", "f"), ("arguments", '{"a": {\n'), UNFINISHED, ("call", "g"), ("arguments", "{}")],
    ),
    (call("{}")[:-12] + "Done.", {}, [("call", "f"), ("arguments", "{}"), ("content", "Done.")]),
    ("<tool_call>no</tool_call>", {}, [("content", "<tool_call>no</tool_call>")]),
    (call('{"a": 1}')[:-17], {}, [("call", "f"), ("arguments", '{"a":'), UNFINISHED]),
    (OPEN, {}, [("call", "f"), ("arguments", '{"a": [1]}')]),
    (OPEN + "\n</tool_call>", {}, [("call", "f"), ("arguments", '{"a": [1]}')]),
    (OPEN, {"is_cut": True}, [("call", "f"), ("arguments", '{"a": [1'), UNFINISHED]),
    (OPEN, {"is_cut": True, "streams_calls": False}, [("content", OPEN)]),
    (call("{}")[:-3], {"is_cut": True}, F),
    (call('{"a": "{"}; b"}'), {}, [("call", "f"), ("arguments", '{"a": "{"}; b"}'), UNFINISHED]),
    (call('{}, "a": 1'), {}, [("call", "f"), ("arguments", '{}, "a": 1'), UNFINISHED]),
    (call('{"a": 1e999}'), {"streams_calls": False}, [("content", call('{"a": 1e999}'))]),
    ('<tool_call>{"name": "f", "a": 1}', {}, [("content", '<tool_call>{"name": "f", "a": 1}')]),
    ('<tool_call>{"name": "f"}', {}, F),
    (
        '<tool_call>[{"name": "f", "arguments": {"a":1.10}}]',
        {},
        [("call", "f"), ("arguments", '{"a":1.10}')],
    ),
    ("A <tool_call> mark:\n" + call("{}"), {}, [("content", "A <tool_call> mark:"), *F]),
    ("<think>a\n" + call("{}"), {"is_cut": True}, [("reasoning", "a\n" + call("{}"))]),
    (f"<think>a\n{call('{}')} No.", {}, [("reasoning", f"a\n{call('{}')} No.")]),
    (f"<think>{call('{}')} No.\n{call('{}')}", {}, [("reasoning", f"{call('{}')} No."), *F]),
    (f"<think>{OPEN},", {}, [("reasoning", OPEN + ",")]),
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


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ('{"a": "x\ny\t"}', {"a": "x\ny\t"}),
        (r'{"a": "\d+ \u00e9 \user it\'s"}', {"a": r"\d+ é \user it's"}),
        (r"""{'a': ('"\x1b', True, None,), }""", {"a": ['"\x1b', True, None]}),
    ],
)
@pytest.mark.parametrize(
    ("syntax", "form"),
    [
        (HermesCalls, call("ARGUMENTS")),
        (HermesCalls, '<tool_call>{"name": "f", "arguments": ARGUMENTS</tool_call>'),
        (HermesCalls, '<tool_call>{"arguments": ARGUMENTS, "name": "f"}'),
        (HermesCalls, '<tool_call>{"name": "f", "arguments": ARGUMENTS, "id": "1"}</tool_call>'),
        (LlamaCalls, '{"name": "f", "parameters": ARGUMENTS}'),
        (GraniteCalls, '<|tool_call|>[{"name": "f", "arguments": ARGUMENTS]'),
        (PhiCalls, 'functools[{"name": "f", "arguments": ARGUMENTS}]'),
        (MistralCalls, "[TOOL_CALLS]f[CALL_ID]a1[ARGS]ARGUMENTS"),
    ],
)
def test_arguments_are_mended(syntax, form, written, meant):
    [name, (_, arguments)] = parse(form.replace("ARGUMENTS", written), syntax=syntax)
    assert (name, json.loads(arguments)) == (("call", "f"), meant)


@pytest.mark.parametrize("syntax", SYNTAXES)
@pytest.mark.parametrize(
    "sentence",
    [
        "Write\nMARK\nand then the call.\n",
        "MARK is the mark {of a call}, as in [1].",
        "Use <function=f> to call it, and </function> after it.",
        "Use <function=f></function>, or MARK<function=f><parameter=a> and a value.",
        "<function=f> starts a call.",
        'Write MARK{"name": "f", "arguments": {...}} or MARKf[ARGS]{...} to call.',
        'Write MARK{"name": "f", "arguments": {"a": your value}} to call.',
        'Write `MARK{"name": "f", "arguments": {}}` to call.',
        'Press `` ` ``, then write `MARK{"name": "f", "arguments": {}}`',
        'Use `a\nb` or `MARK{"name": "f", "arguments": {}}`',
        'Like so:\n```json\nMARK\n{"name": "f", "arguments": {}}\nMARK\n```\nShall I?',
        "Like so:\n```\n<function=NAME>\n<parameter=KEY>\nv\n</parameter>\n</function>\n```",
        '{"answer": "MARK<function=f></function></tool_call>"}',
        '{"name": "Ann", "parameters": {}}',
    ],
)
def test_a_mention_stays_a_whole_sentence(syntax, sentence):
    for mark in (syntax.open, *syntax.other_opens):
        text, options = sentence.replace("MARK", mark), {"syntax": syntax, "functions": [FUNCTION]}
        assert parse(text, **options) == [("content", text)]
        assert parse(text, (), Thinking.STARTED, **options) == [("reasoning", text)]


@pytest.mark.parametrize("syntax", [MistralCalls, XmlCalls])
@pytest.mark.parametrize(
    ("opening", "unit"),
    [
        ("", "\n"),
        ("", "MARK "),
        ("<think>", "MARK\n"),
        ("MARK", '{"a": "{'),
        ("MARK[", '{"a": [{}]},'),
        ('MARK{"name": "f", "arguments": {"a": "', "\\x\n"),
        ("MARK<function=f><parameter=a>", "< "),
        ("MARK<function=f><parameter=b>[", '"</parameter>",'),
    ],
)
def test_time_grows_with_the_length_only(syntax, opening, unit):
    def seconds(count):
        text, start = (opening + unit * count).replace("MARK", syntax.open), time.thread_time()
        parse(text, range(0, len(text), 4), syntax=syntax, functions=[FUNCTION])
        return time.thread_time() - start

    count = 1000 // len(unit)
    assert seconds(64 * count) < 4 * 64 * seconds(count)


@given(st.dictionaries(st.text(), st.text() | st.dictionaries(st.text(), st.integers())))
def test_arguments_come_back(arguments):
    [_, (_, text)] = parse(call(json.dumps(arguments, ensure_ascii=False)))
    assert json.loads(text) == arguments


@pytest.mark.parametrize("path", [r"C:\Users\tom", r"C:\new\users", r"\d\"\n"])
def test_a_stray_backslash_beside_an_escape_is_not_guessed_at(path):
    arguments = f'{{"a": "{path}"}}'
    for cuts in ((), range(len(text := call(arguments)))):
        assert parse(text, cuts) == [("call", "f"), ("arguments", arguments), UNFINISHED]
        assert parse(text, cuts, streams_calls=False) == [("content", text)]


def test_stray_backslashes_with_one_meaning_are_mended():
    [_, (_, arguments)] = parse(call(r'{"a": "C:\Users\\tom\docs", "b": "\n"}'))
    assert json.loads(arguments) == {"a": r"C:\Users\tom\docs", "b": "\n"}
