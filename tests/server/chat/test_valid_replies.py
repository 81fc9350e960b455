"""Random walks through a grammar: whatever ends, and is then parsed, satisfies its schema."""

import json
import random
from threading import Semaphore
from typing import Annotated, Literal

import jsonschema_rs
import numpy as np
import pydantic
import pytest

from corelm.configs.errors import RequestError
from corelm.configs.structured_outputs import StructuredOutputsParams
from corelm.server.chat.conversation import TurnRequest
from corelm.server.chat.parsers.base import Thinking
from corelm.server.chat.parsers.gemma_calls import GemmaCalls
from corelm.server.chat.parsers.json_calls import HermesCalls
from corelm.server.chat.parsers.xml_calls import XmlCalls
from corelm.server.chat.turn_grammar import TurnGrammar
from corelm.server.text.grammar import Grammar, GrammarCompiler, next_mask
from tests.checkpoints import VOCAB_SIZE, thinking_tokenizer
from tests.server.chat.test_parsers import SYNTAXES, parse
from tests.servers import user

TOKENIZER = thinking_tokenizer()
BACKEND, END = TOKENIZER.backend_tokenizer, TOKENIZER.eos_token_id
COMPILER = GrammarCompiler(BACKEND, VOCAB_SIZE, [END], Semaphore())
# What a walk tries to say. The grammar has the last word.
PHRASES = ["\n</parameter>", "< /parameter>", "\n<parameter=a>\n", "null", "true", '["a"]', "2.0"]
PHRASES += ['"\\u0061":', '<|"|>', '"a":', "</s>", "\n</parameter>", *'""]]}}[{,15a\n']


def encode(text):
    return TOKENIZER.encode(text, add_special_tokens=False)


def walk(start, rng):
    """A text that the grammar lets end, or None."""
    matcher, said, wanted = start.deep_copy(), [], []
    while len(said) < 600:
        mask = next_mask(matcher, VOCAB_SIZE).view(np.uint8)
        allowed = np.flatnonzero(np.unpackbits(mask, count=VOCAB_SIZE, bitorder="little"))
        wanted = wanted or encode(rng.choice(PHRASES))
        if (token := wanted.pop(0)) not in allowed:
            token, wanted = int(rng.choice(allowed)), []
        if token == END:
            return TOKENIZER.decode(said)
        matcher.consume_token(token)
        said.append(token)
    return None


def walks(grammar, count):
    start, rng = COMPILER.compile(grammar).matcher, random.Random(0)
    texts = [text for _ in range(count) if (text := walk(start, rng)) is not None]
    assert texts
    return texts


def answer_grammar(schema):
    return Grammar.of(StructuredOutputsParams(json=schema), "response_format")


def turn_grammar(syntax, function, thinking=Thinking.OFF, choice="required", answer=None):
    tools = [{"function": function}]
    asked = TurnRequest(messages=user("Hi"), tools=tools, tool_choice=choice)
    tokenizer = type("Tokenizer", (), {"backend": BACKEND})
    return TurnGrammar(tokenizer, asked, thinking, answer).build([function], syntax, True)


def function_of(schema):
    """One whose only argument has this schema."""
    own = {key: value for key, value in schema.items() if key != "$defs"}
    root = {"properties": {"a": own}, "required": ["a"], "$defs": schema.get("$defs", {})}
    return {"name": "f", "parameters": root, "strict": True}


def allows(grammar, tokens):
    matcher = COMPILER.compile(grammar).matcher
    return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"


class Dog(pydantic.BaseModel):
    kind: Literal["dog", "pup"] = "dog"
    friend: "Pet | None" = None


Pet = Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]
Dog.model_rebuild()
INTEGER, TEXT = {"type": "integer"}, {"type": "string"}


def closed(**properties):
    listed = {"properties": properties, "required": [*properties]}
    return {"type": "object", **listed, "additionalProperties": False}


SERVED = [
    pydantic.TypeAdapter(Pet).json_schema(),
    pydantic.TypeAdapter(list[Pet] | None).json_schema(),
    {"oneOf": [closed(tag={"const": 1}), closed(tag={"const": 2}), closed(other=INTEGER)]},
    {"type": "object", "oneOf": [{"properties": {"tag": {"const": tag}}} for tag in "ab"]},
    {"oneOf": [TEXT, INTEGER, {"type": "null"}]},
    {"oneOf": [{"const": "a", "title": "A"}, {"enum": ["1", 1, True]}]},
    {"oneOf": [INTEGER | {"maximum": 0}, INTEGER | {"exclusiveMinimum": 0}, {"const": 0.5}]},
    {"oneOf": [{"type": "array", "items": one, "minItems": 1} for one in (TEXT, INTEGER)]},
    {"anyOf": [TEXT, INTEGER | {"minimum": 99}, {"type": "array", "items": INTEGER}]},
    {"anyOf": [TEXT | {"minLength": 4}, TEXT | {"pattern": "^b$"}]},
    {"anyOf": [{"const": "1"}, INTEGER | {"minimum": 9}]},
    {"type": "string", "enum": ["a", None, "</parameter>"]},
    {"enum": ["a", "bbb"], "maxLength": 1},
    TEXT | {"minLength": 20},
    {"type": "array", "prefixItems": [INTEGER], "additionalItems": False},
    {"type": "object", "properties": {"a": INTEGER}, "required": ["a"], "minProperties": 2},
]


@pytest.mark.parametrize("schema", SERVED, ids=lambda schema: json.dumps(schema)[-60:])
def test_answers_and_calls_are_valid(schema, is_long):
    count = 200 if is_long else 12
    for text in walks(answer_grammar(schema), count):
        jsonschema_rs.validate(schema, json.loads(text))
    function = function_of(schema)
    for syntax in (
        SYNTAXES[1:] if is_long or schema is SERVED[0] else (HermesCalls, XmlCalls, GemmaCalls)
    ):
        for text in walks(turn_grammar(syntax, function), count):
            name, (_, arguments) = parse(text, (), Thinking.OFF, syntax, functions=[function])
            assert name == ("call", "f")
            jsonschema_rs.validate(function["parameters"], json.loads(arguments))


@pytest.mark.parametrize(
    ("schema", "advice"),
    [
        ({"oneOf": [INTEGER, {"type": "number"}]}, "write anyOf"),
        ({"oneOf": [TEXT, {"const": "a"}]}, "write anyOf"),
        ({"oneOf": [{"enum": [1, 2]}, {"const": 2.0}]}, "write anyOf"),
        ({"oneOf": [{"type": "array", "items": one} for one in (TEXT, INTEGER)]}, "write anyOf"),
        ({"type": "object", "oneOf": [{"required": ["a"]}, {"required": ["b"]}]}, "write anyOf"),
        ({"oneOf": [{"$ref": "#/$defs/a"}] * 2, "$defs": {"a": TEXT}}, "write anyOf"),
        ({"items": {"$ref": "#/$defs/a"}, "$defs": {"a": {"oneOf": [{}, TEXT]}}}, "write anyOf"),
        ({"$ref": "#a", "$defs": {"a": {"$anchor": "a", "oneOf": [{}, TEXT]}}}, "anyOf|#/.defs"),
        ({"allOf": [{"oneOf": [TEXT, INTEGER]}] * 2 + [{"oneOf": [{}, {}]}]}, "write anyOf"),
        ({"oneOf": [{"allOf": [{"anyOf": [{}, {}]}] * 40}, TEXT]}, "too many"),
        ({"type": "object", "minProperties": 2}, "lower it to 1"),
        ({"properties": {"a": {"const": "\x1b"}}}, "additionalProperties: false"),
        ({"const": 2**53 + 1}, "make it a string"),
    ],
)
def test_what_could_be_broken_is_refused(schema, advice):
    with pytest.raises(RequestError, match=advice):
        COMPILER.compile(answer_grammar(schema))
    for syntax in SYNTAXES[1:]:
        with pytest.raises(RequestError, match=advice):
            COMPILER.compile(turn_grammar(syntax, function_of(schema)))


def test_a_large_union_is_served():
    for branches in (
        [{"const": number} for number in range(5000)],
        [closed(name=TEXT, tag={"const": number}) for number in range(200)],
    ):
        COMPILER.compile(answer_grammar({"oneOf": branches}))


def test_an_unlisted_xml_argument_keeps_to_its_schema():
    function = {"name": "f", "parameters": {"required": ["a"], "additionalProperties": INTEGER}}
    text = "<tool_call>\n<function=f>\n<parameter=a>\n{}\n</parameter>\n</function>\n</tool_call>"
    grammar = turn_grammar(XmlCalls, function)
    assert [allows(grammar, encode(text.format(value))) for value in ("1", "[]")] == [True, False]


def test_a_listed_key_cannot_return_in_another_spelling():
    grammar = answer_grammar({"properties": {"a": INTEGER}})
    assert allows(grammar, encode('{"a": 1, "b": "x"}'))
    assert not allows(grammar, encode(r'{"a": 1, "\u0061": "x"}'))
    assert allows(answer_grammar(closed(a=TEXT)), encode(r'{"a": "\u001b"}'))


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        (TEXT | {"format": "date"}, ["2024-02-29", "2000-02-29", "2023-02-28"], "2023-02-29"),
        (TEXT | {"format": "date-time"}, ["1900-12-29T00:00:00Z"], "1900-02-29T00:00:00Z"),
        (INTEGER | {"minimum": 0, "maximum": 2**53 + 3}, [2**53], 2**53 + 4),
    ],
)
def test_the_edges_of_dates_and_large_bounds(schema, valid, invalid):
    grammar = answer_grammar(schema)
    assert all(allows(grammar, encode(json.dumps(value))) for value in valid)
    assert not allows(grammar, encode(json.dumps(invalid)))


def spelled(text):
    """In single bytes, even where a mark has a token."""
    return [token for character in text for token in encode(character)]


@pytest.mark.parametrize("syntax", SYNTAXES[1:])
def test_a_strict_tool_cannot_be_called_past_its_grammar(syntax):
    function, call = function_of(INTEGER), '{"name": "f", "arguments": {}}'
    grammar = turn_grammar(syntax, function, choice="auto")
    assert allows(grammar, spelled("Plain <b>words</b> {}"))
    for mark in (syntax.open, *syntax.other_opens):
        assert not allows(grammar, spelled(f"\n{mark}{call}"))


def test_a_thought_cannot_end_before_the_schema_starts():
    grammar = turn_grammar(None, {"name": "f"}, Thinking.STARTED, "auto", answer_grammar(INTEGER))
    assert allows(grammar, spelled("a") + encode("</think>\n\n1"))
    assert not allows(grammar, spelled("a</think>b") + encode("</think>\n\n1"))
