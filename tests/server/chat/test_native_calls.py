"""The forms that are neither JSON nor XML: Python's, Gemma 4's and Harmony."""

import json
import re
from itertools import count

import jsonschema_rs
import pytest
from hypothesis import given
from hypothesis import strategies as st

from corelm.configs.errors import RequestError
from corelm.server.chat.parsers.base import Thinking
from corelm.server.chat.parsers.gemma_calls import GemmaCalls
from corelm.server.chat.parsers.harmony import HarmonyCalls
from corelm.server.chat.parsers.python_calls import LfmCalls, OlmoCalls
from corelm.server.chat.parsers.thought_marks import GEMMA_THOUGHT, MISTRAL_THOUGHT
from tests.server.chat.test_any_output import LETTER
from tests.server.chat.test_parsers import FUNCTION, UNFINISHED, F, parse
from tests.server.chat.test_valid_replies import (
    INTEGER,
    TEXT,
    allows,
    closed,
    encode,
    function_of,
    turn_grammar,
    walks,
)

LFM, OLMO = {"syntax": LfmCalls}, {"syntax": OlmoCalls}
GEMMA = {"syntax": GemmaCalls, "thought": GEMMA_THOUGHT}
HARMONY = {"syntax": HarmonyCalls, "functions": [FUNCTION]}
NEXT, FINAL = "<|end|><|start|>assistant", "<|channel|>final<|message|>"
ANALYSIS, TO_F = "<|channel|>analysis<|message|>", "<|channel|>commentary to=functions.f<|message|>"


def lfm(calls):
    return f"<|tool_call_start|>[{calls}]<|tool_call_end|>"


def gemma(arguments):
    return f"<|tool_call>call:f{arguments}<tool_call|>".replace("§", '<|"|>')


def f(arguments):
    return [("call", "f"), ("arguments", arguments)]


def text(content):
    return [("content", content)]


CASES = [
    (lfm("f(), a.b-c()") + "Wait.", LFM, [*F, ("call", "a.b-c"), F[1], *text("Wait.")]),
    (lfm("f(a='),]', from=[True, None],)"), LFM, f('{"a": "),]", "from": [true, null]}')),
    (lfm('f( a = {"b": 1.10} )'), LFM, f('{"a": {"b": 1.10}}')),
    (lfm("f(a=1"), LFM, f('{"a": 1}')),
    (lfm(r"f(a='s/\/\d\n')"), LFM, f(r'{"a": "s/\\/\\d\n"}')),
    (
        lfm(r"f(a='C:\Users\tom')"),
        LFM | {"streams_calls": False},
        text(lfm(r"f(a='C:\Users\tom')")),
    ),
    (lfm(r'f(a="\x1b", b="")'), LFM, f(r'{"a": "\u001b", "b": ""}')),
    (lfm(r"f(a=r'\t\'\\', b=" + '"""a"b\n""")'), LFM, f(r"""{"a": "\\t\\'\\\\", "b": "a\"b\n"}""")),
    (f"Read `a`{gemma('{}')}", GEMMA, text("Read `a`") + F),
    (f"See:\n```\na\n```{lfm('f()')}", LFM, text("See:\n```\na\n```") + F),
    ("`a`<|channel>thought\nb<channel|>", GEMMA, [*text("`a`"), ("reasoning", "b")]),
    ("`a` `<channel|>` or `<channel|>`", GEMMA, text("`a` `<channel|>` or `<channel|>`")),
    ("<|channel|>commentary to=functions.fjson<|message|>{}", HARMONY, F),
    (TO_F, HARMONY, F),
    (lfm("f(1)"), LFM, text(lfm("f(1)"))),
    (lfm("f(a='it's')"), LFM, [*f('{"a": "it"s\')]'), UNFINISHED]),
    (lfm("f(a=1+x)"), LFM | {"streams_calls": False}, text(lfm("f(a=1+x)"))),
    ("<|tool_call_start|>[f(a=1", LFM | {"is_cut": True}, [*f('{"a": 1'), UNFINISHED]),
    ("So:<function_calls>f()\nf(a=1)\n</function_calls>", OLMO, text("So:") + F + f('{"a": 1}')),
    (
        gemma('{a:§"x\\n\n<}§,b c:[1,{d:None}]}'),
        GEMMA,
        f(r'{"a":"\"x\\n\n<}","b c":[1,{"d":null}]}'),
    ),
    (gemma('{§a§:"x", "b": §§}') + gemma("{}"), GEMMA, f('{"a":"x", "b": ""}') + F),
    (gemma("{a:§<tool_call|>§"), GEMMA, f('{"a":"<tool_call|>"}')),
    (gemma("{a:1},b:2}"), GEMMA, [*f('{"a":1},b:2}'), UNFINISHED]),
    (gemma("{a:Oslo}"), GEMMA | {"streams_calls": False}, text(gemma("{a:Oslo}"))),
    (f"<|channel>thought\nSo\n{gemma('{}')}", GEMMA, [("reasoning", "So"), *F]),
    ("<|channel>thought\n<channel|>a<channel|>", GEMMA | {"thinking": Thinking.OFF}, text("a")),
    ("a<|channel>thought\nb<channel|>", GEMMA, [*text("a"), ("reasoning", "b")]),
    ('{"a": "<channel|>"}', {"thought": GEMMA_THOUGHT}, text('{"a": "<channel|>"}')),
    ("[THINK]a[/THINK]b", {"thought": MISTRAL_THOUGHT}, [("reasoning", "a"), *text("b")]),
    (f"{ANALYSIS}a{NEXT}{ANALYSIS}b{NEXT}{FINAL}c", HARMONY, [("reasoning", "a\n\nb"), *text("c")]),
    (f"{ANALYSIS}a{FINAL}c\n", HARMONY, [("reasoning", "a"), *text("c\n")]),
    (f"<|channel|>commentary<|message|>Wait{NEXT}{TO_F}{{}}", HARMONY, text("Wait") + F),
    (" to=functions.f<|channel|>commentary json<|message|>{}<|call|>", HARMONY, F),
    ("<|channel|>analysis to=f code<|message|>{}", HARMONY, F),
    ("<|channel|>analysis to=python<|message|>1+1", HARMONY, [("reasoning", "1+1")]),
    (f"<|channel|>commentary to=assistant{FINAL}a", HARMONY, text("a")),
    (TO_F + "{}", {"syntax": HarmonyCalls}, text("{}")),
    (TO_F + '{"a": "b', HARMONY | {"is_cut": True}, [*f('{"a": "b'), UNFINISHED]),
    (TO_F + '{"a": "b', HARMONY | {"is_cut": True, "streams_calls": False}, text('{"a": "b')),
    (f"{ANALYSIS}a{NEXT}<|channel|>commentary to=fun", HARMONY, [("reasoning", "a")]),
    (f"{FINAL}Write <|end|> last.<|end|>", HARMONY, text("Write <|end|> last.")),
    (f'{FINAL}["{NEXT}"]', HARMONY, text(f'["{NEXT}"]')),
    ("No header.", HARMONY, text("No header.")),
    (f" to=me{NEXT}{TO_F}{{}}", HARMONY | {"thinking": Thinking.OFF}, text(" to=me") + F),
]


@pytest.mark.parametrize(("output", "options", "expected"), CASES)
def test_known_output_cut_at_every_position(output, options, expected):
    for cut in range(len(output) + 1):
        assert parse(output, [cut], **options) == expected


# Each ¤ becomes a letter of its own, which we then look for.
FRAGMENTS = [
    lfm("f(a='¤'), f(a=[\"¤\"])"),
    gemma("{a:§¤§}"),
    TO_F + '{"a": "¤"}',
    "f(a=",
    "call:f{a:",
]
FRAGMENTS += [*LfmCalls.marks(), *GemmaCalls.marks(), *GEMMA_THOUGHT[:2], NEXT, FINAL, ANALYSIS]
FRAGMENTS += ["<|end|>", "<|tool_call_start|>[f(a=", "<|tool_call>call:f{a:", *"¤¤(){}[]\"',\n "]


@pytest.mark.parametrize("options", [LFM, GEMMA, HARMONY], ids=["lfm", "gemma", "harmony"])
@given(st.lists(st.sampled_from(FRAGMENTS), max_size=8), st.booleans(), st.booleans())
def test_nothing_is_lost_in_any_split(options, fragments, is_cut, streams_calls):
    codes = count(0x4E00)
    output = re.sub("¤", lambda _: chr(next(codes)), "".join(fragments))
    options = options | {"is_cut": is_cut, "streams_calls": streams_calls}
    pieces = parse(output, **options)
    assert parse(output, range(len(output) + 1), **options) == pieces
    assert LETTER.findall("".join(said for _, said in pieces)) == LETTER.findall(output)
    for place, (kind, said) in enumerate(pieces):
        if kind == "arguments" and pieces[place + 1 : place + 2] != [UNFINISHED]:
            assert isinstance(json.loads(said), dict)


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from("abc"), inner),
    max_leaves=5,
)


@pytest.mark.parametrize("syntax", [LfmCalls, OlmoCalls, GemmaCalls])
@given(st.dictionaries(st.sampled_from("abc"), VALUES))
def test_a_call_that_we_write_is_read_back(syntax, arguments):
    [name, (_, read)] = parse(syntax.write([{"name": "f", "arguments": arguments}]), syntax=syntax)
    assert (name, json.loads(read)) == (F[0], arguments)


OPTIONAL = {"properties": dict.fromkeys("cBa", INTEGER)}
NESTED = closed(a={"type": "array", "items": closed(b=TEXT), "minItems": 1, "maxItems": 2})
TREE = {"properties": {"a": {"type": "array", "items": {"$ref": "#"}}}, "type": "object"}


@pytest.mark.parametrize(
    ("schema", "write", "valid", "invalid"),
    [
        (OPTIONAL, lfm, ["f()", "f(a=1)", "f(c=1, a=2)"], ["f(, a=1)", "f(a=1, a=1)", "f(d=1)"]),
        (closed(a={"type": "boolean"}), lfm, ["f(a=True)", "f(a=false)"], ["f(a=None)", "f()"]),
        (
            closed(a={"items": TEXT}),
            lfm,
            [r"f(a=['\''])", 'f(a=["b"])'],
            ["f(a=[1])", "f(a=['b'c'])"],
        ),
        (closed(a={"enum": ["b", None]}), lfm, ["f(a='b')", 'f(a="b")', "f(a=None)"], ["f(a='c')"]),
        (OPTIONAL, gemma, ["{}", "{c:1}", "{a:1,B:2,c:3}"], ["{,c:1}", "{a:§§}", "{d:1}"]),
        (NESTED, gemma, ['{a:[{b:§"\n§},{b:§§}]}'], ["{a:[]}", "{a:[{b:§§},{b:§§},{b:§§}]}"]),
        (TREE, gemma, ["{a:[{a:[{}]},{}]}"], ["{a:[1]}"]),
        (closed(a={}), gemma, ["{a:{x:[§y§,null]}}"], ["{a:y}"]),
        (closed(a=TEXT | {"pattern": "^b$"}), gemma, ['{a:"b"}'], ['{a:"c"}', "{a:§c§}"]),
    ],
)
def test_what_a_grammar_allows(schema, write, valid, invalid):
    syntax = LfmCalls if write is lfm else GemmaCalls
    grammar = turn_grammar(syntax, {"name": "f", "parameters": schema})
    assert [call for call in valid + invalid if allows(grammar, encode(write(call)))] == valid


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "array", "items": TEXT | {"maxLength": 2}, "minItems": 2, "maxItems": 3},
        {"type": "array", "items": False},
        {"type": "object", "additionalProperties": {"type": "boolean"}},
        {
            "type": "object",
            "required": ["a:b"],
            "properties": {"a:b": {"const": '<|"|>'}, "c": False},
        },
    ],
)
@pytest.mark.parametrize("syntax", [LfmCalls, GemmaCalls])
def test_values_in_a_models_own_form_are_valid(syntax, schema):
    function = function_of(schema)
    for output in walks(turn_grammar(syntax, function), 8):
        _, (_, arguments) = parse(output, syntax=syntax)
        jsonschema_rs.validate(function["parameters"], json.loads(arguments))


@pytest.mark.parametrize("syntax", [LfmCalls, GemmaCalls, HarmonyCalls])
def test_a_name_that_could_not_be_read_is_refused(syntax):
    with pytest.raises(RequestError, match="use letters"):
        turn_grammar(syntax, {"name": "get weather"})
