"""What holds for every parser, whatever a model writes."""

import json
import re
from itertools import count

import pytest
from hypothesis import given
from hypothesis import strategies as st

from corelm.server.chat.parsers.base import Thinking
from tests.server.chat.test_parsers import FUNCTION, SYNTAXES, parse

# Each § becomes a letter of its own, which we then look for. OPEN and CLOSE are the parser's marks.
JSON_CALL = '{"name": "f", "arguments": {"a": "§"}}'
CALLS = [
    f"OPEN\n{JSON_CALL}\nCLOSE",
    f"OPEN[{JSON_CALL}, {JSON_CALL}]CLOSE",
    'OPEN{"arguments": {"a": "§\n"}, "name": "f"}CLOSE',
    'OPEN{"name": "f", "arguments": {"a": "§\n',
    'OPEN{"name": "f", "arguments": {"a": ["§"',
    'OPENf[ARGS]{"a": "§"}',
    "OPEN\n<function=f>\n<parameter=a>\n§\n</parameter>\n</function>\nCLOSE",
    "\n<function=f>\n<parameter=b>\n['§']",
]
OTHERS = ["<think>", "</think>", "OPEN", "CLOSE", "</parameter>", "<parameter=a>§", "</tool"]
OTHERS += ["§ ", "Use <function=f> §", "OPEN is § ", 'OPEN{"name": "f", "a": "§"}', '"§": ']
OTHERS += [*"{}[]\"'\\<,`\n "]
LETTER = re.compile("[\u4e00-\u5dff]")


@pytest.mark.parametrize("syntax", SYNTAXES)
@given(
    thinking=st.sampled_from(Thinking),
    fragments=st.lists(st.sampled_from(OTHERS) | st.sampled_from(CALLS), max_size=8),
    step=st.integers(2, 20),
    options=st.fixed_dictionaries(
        dict.fromkeys(["is_cut", "one_call", "streams_calls"], st.booleans())
    ),
)
def test_nothing_is_lost_or_invented_in_any_split(syntax, thinking, fragments, step, options):
    text = "".join(fragments).replace("OPEN", syntax.open).replace("CLOSE", syntax.close)
    codes = count(0x4E00)
    text = re.sub("§", lambda _: chr(next(codes)), text)

    def read(cuts):
        return parse(text, cuts, thinking, syntax, functions=[FUNCTION], **options)

    pieces = read(())
    assert read(range(len(text) + 1)) == read(range(0, len(text), step)) == pieces

    kinds, said = [kind for kind, _ in pieces], "".join(piece for _, piece in pieces)
    assert LETTER.findall(said) == LETTER.findall(text)
    is_thinking = thinking is Thinking.STARTED
    if thinking is Thinking.MAY_START and text.lstrip().startswith("<think>"):
        is_thinking, text = True, text.lstrip().removeprefix("<think>")
    if "call" not in kinds:
        kept = re.sub(r"\n*</think>\n*", "", text.lstrip("\n"), count=1) if is_thinking else text
        assert said == kept

    written = sum(1 + ("[{" in fragment) for fragment in fragments if fragment in CALLS)
    is_cut_thought = is_thinking and options["is_cut"] and "</think>" not in text
    most = 0 if is_cut_thought else min(written, 1) if options["one_call"] else written
    assert kinds.count("call") <= most
    assert options["streams_calls"] or "unfinished" not in kinds
    for place in (place for place, kind in enumerate(kinds) if kind == "call"):
        assert pieces[place] == ("call", "f") and kinds[place + 1] == "arguments"
        if kinds[place + 2 : place + 3] != ["unfinished"]:
            assert json.loads(pieces[place + 1][1]).keys() & {"a", "b"}
