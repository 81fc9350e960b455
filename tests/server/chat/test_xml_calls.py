"""Qwen3.5's form of tool calls. Unscripted, the random model obeys only grammars."""

import json
from typing import Literal

import openai
import pydantic
import pytest

from corelm.server.chat.parsers.xml_calls import XmlCalls
from tests.checkpoints import thinking_tokenizer, write_tiny
from tests.server.chat.test_parsers import parse
from tests.server.chat.test_tools import OFF, ask
from tests.servers import threaded_server, user

TEMPLATE = (
    "{% for tool in tools or [] %}({{ tool.function.name }}){% endfor %}"
    "{% for m in messages %}{% if m.role == 'system' and not loop.first %}"
    "{{ raise_exception('System message must be at the beginning.') }}{% endif %}"
    "[{{ m.role }}]{{ m.content }}{% for call in m.tool_calls %}"
    "<tool_call><function={{ call.function.name }}>"
    "{% for k, v in call.function.arguments | items %}"
    "<parameter={{ k }}>{{ v }}</parameter>{% endfor %}</function></tool_call>{% endfor %}"
    "{% endfor %}[assistant]<think>{{ '</think>' if enable_thinking is false }}"
)


class Place(pydantic.BaseModel):
    city: Literal["Oslo", "Zürich"]


class Trip(pydantic.BaseModel):
    note: str
    days: int = pydantic.Field(ge=1, le=9)
    by: Literal["1", "train"] | None
    to: Place
    code: str = pydantic.Field(pattern="^[0-9]{2}$")
    urgent: bool = False
    guest: str | None = None


FUNCTION = {"name": "f", "parameters": Trip.model_json_schema()}
TOOLS = [{"type": "function", "function": FUNCTION}]


def call(name="f", **values):
    parts = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function={name}>\n{parts}</function>\n</tool_call>"


def read(text, cuts=()):
    return parse(text, cuts, syntax=XmlCalls, functions=[FUNCTION])


@pytest.mark.parametrize(
    ("key", "written", "meant"),
    [
        ("note", "5", "5"),
        ("note", '\n "é" <b>\\\n', '\n "é" <b>\\\n'),
        ("note", "", ""),
        ("days", " 5", 5),
        ("days", "five", "five"),
        ("days", "NaN", "NaN"),
        ("by", "1", "1"),
        ("by", "None", None),
        ("to", '{"city": "</parameter>"}', {"city": "</parameter>"}),
        ("code", "12", "12"),
        ("code", '"12"', "12"),
        ("urgent", "True", True),
        ("guest", "null", None),
        ("guest", '"Al', '"Al'),
        ("guest", '"Al"', '"Al"'),
        ("unlisted", "[1]", [1]),
    ],
)
def test_the_schema_gives_a_value_its_type(key, written, meant):
    text = call(**{key: written})
    [name, (_, arguments)] = whole = read(text)
    assert (name, json.loads(arguments)) == (("call", "f"), {key: meant})
    assert all(read(text, [cut]) == whole for cut in range(len(text)))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"Hm.\n\n{call()}\n{call('g')}", ["Hm.", "f", "{}", "g", "{}"]),
        (call(note="a", days=1).replace("\n", ""), ["f", '{"note": "a", "days": 1}']),
        (call(days=1).replace("</function>", "") + "Done.", ["f", '{"days": 1}', "Done."]),
        (call(note="abc").partition("</par")[0] + "</par", ["f", '{"note": "abc\\n</par', ""]),
        (call(note="a").partition("</func")[0], ["f", '{"note": "a"}']),
        (
            call(note="a", days=1).replace("</parameter>\n", "", 1),
            ["f", '{"note": "a", "days": 1}'],
        ),
        (
            call(note="a</parameter>b"),
            ["f", '{"note": "a"b\n</parameter>\n</function>\n', ""],
        ),
        ('<function=f>{"days": 1}</function>', ['<function=f>{"days": 1}</function>']),
        ("So.<function=f>\n</function>", ["So.", "f", "{}"]),
        (call(note="x").replace("</parameter>\n", "") + "So.", ["f", '{"note": "x"}', "So."]),
        (call(days=2).replace("</parameter>\n", ""), ["f", '{"days": 2}']),
        ("<tool_call>no</tool_call>", ["<tool_call>no</tool_call>"]),
    ],
)
def test_loose_and_cut_calls(text, expected):
    assert [piece for _, piece in read(text)] == expected


STRINGS = {"type": "array", "items": {"type": "string"}}
TEXT = {"type": "string"}


@pytest.mark.parametrize(
    ("schema", "written", "meant"),
    [
        (STRINGS, "['a', \"it's\"]", ["a", "it's"]),
        (STRINGS, "('a',)", ["a"]),
        (STRINGS, '[\n  "a\nb",\n]', ["a\nb"]),
        (STRINGS, '"[\\"a\\"]"', ["a"]),
        (STRINGS, "['a'", "['a'"),
        ({"type": "object"}, "{'a': True, 'b': [None, false]}", {"a": True, "b": [None, False]}),
        ({"anyOf": [STRINGS, {"type": "null"}]}, "['a']", ["a"]),
        ({"anyOf": [STRINGS, TEXT]}, "['a']", ["a"]),
        ({"anyOf": [STRINGS, TEXT]}, "[a](b)", "[a](b)"),
        (TEXT, "['a']", "['a']"),
        ({"type": "integer"}, "5.0", 5.0),
        ({"type": "integer"}, '"5"', 5),
        ({"enum": [1, 2]}, "3", 3),
        ({"type": "boolean"}, "TRUE", True),
        ({"type": ["string", "null"], "maxLength": 9}, '"a"', '"a"'),
        ({"type": ["string", "null"]}, "none", "none"),
        ({"anyOf": [TEXT], "minLength": 1}, "12", "12"),
        ({"anyOf": [TEXT, {"type": "integer", "minimum": 9}]}, "5", "5"),
        ({"anyOf": [TEXT, {"type": "integer", "minimum": 9}]}, "9", 9),
        ({"anyOf": [{"const": "1"}, {"type": "integer", "minimum": 9}]}, "1", "1"),
        ({"$ref": "#/properties/a"}, "[1]", [1]),
    ],
)
@pytest.mark.parametrize("is_listed", [True, False])
def test_a_value_gets_the_type_that_was_meant(schema, written, meant, is_listed):
    root = {"properties": {"a": schema}} if is_listed else {"additionalProperties": schema}
    functions = [{"name": "f", "parameters": root}]
    [_, (_, arguments)] = parse(call(a=written), syntax=XmlCalls, functions=functions)
    assert json.loads(arguments) == {"a": meant}
    assert type(json.loads(arguments)["a"]) is type(meant)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = write_tiny(tmp_path_factory.mktemp("xml"), "qwen3_5_text")
    tokenizer = thinking_tokenizer()
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    with threaded_server(folder) as client:
        yield client


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_reasoning_and_a_call_streamed_and_whole(server, think, choice):
    values = {"note": "a\nb", "days": 3, "by": "train", "to": '{"city": "Oslo"}', "code": '"07"'}
    think(f"Hm.\n</think>\n\n{call(**values, guest='Al')}")
    reasoning, content, [(name, arguments)], finish = ask(
        server, tools=TOOLS, tool_choice=choice, max_tokens=400
    )
    assert (reasoning, content, name, finish) == ("Hm.", "", "f", "tool_calls")
    meant = values | {"to": {"city": "Oslo"}, "code": "07", "guest": "Al"}
    assert json.loads(arguments) == meant


def test_a_forced_call_is_valid_by_grammar(server, think):
    think(call(note="a", days=77, by="boat"))
    schema = Trip.model_json_schema()
    del schema["properties"]["guest"]  # a random model would never end it
    tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
    options = {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False}
    [(_, arguments)] = ask(server, OFF, max_tokens=500, **options)[2]
    assert Trip.model_validate_json(arguments, strict=True).note == "a"


@pytest.mark.parametrize("choice", ["auto", "required"])
@pytest.mark.parametrize(
    ("schema", "written", "meant"),
    [
        ({"type": "string", "minLength": 1, "maxLength": 40}, '"é" <b>\n', '"é" <b>\n'),
        ({"type": "boolean"}, "False", False),
        ({"type": "boolean"}, "true", True),
        ({"type": ["integer", "null"]}, "None", None),
        ({"type": ["integer", "null"]}, "12", 12),
        ({"allOf": [{"type": "string"}]}, "123", "123"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}], "x-note": 1}, "123", "123"),
    ],
)
def test_values_pass_as_the_template_writes_them(server, think, choice, schema, written, meant):
    think(call(a=written))
    root = {"$ref": "#/$defs/f", "$defs": {"f": {"properties": {"a": schema}, "required": ["a"]}}}
    tools = [{"type": "function", "function": {"name": "f", "parameters": root}}]
    [(_, arguments)] = ask(server, OFF, tools=tools, tool_choice=choice, max_tokens=200)[2]
    assert json.loads(arguments) == {"a": meant}


def test_a_forced_string_keeps_its_length(server, think):
    think(call(a="abcdef"))
    root = {"properties": {"a": {"type": "string", "maxLength": 3}}, "required": ["a"]}
    tools = [{"type": "function", "function": {"name": "f", "parameters": root}}]
    options = {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False}
    assert ask(server, OFF, max_tokens=200, **options)[2] == [("f", '{"a": "abc"}')]


def test_a_cut_call_can_be_sent_back(server):
    cut = {"id": "1", "function": {"name": "f", "arguments": '{"a": "ab'}}
    messages = [*user("b"), {"role": "assistant", "tool_calls": [cut]}]
    tokens = server.post("/tokenize", json={"messages": messages}).json()["tokens"]
    assert '<parameter=arguments>{"a": "ab</parameter>' in thinking_tokenizer().decode(tokens)


def test_a_schema_that_xml_cannot_follow_is_refused(server):
    tools = [{"type": "function", "function": {"name": "f", "parameters": {"anyOf": [{}, {}]}}}]
    with pytest.raises(openai.BadRequestError, match="'anyOf' cannot be enforced"):
        ask(server, tools=tools, tool_choice="required")


def test_all_instructions_reach_a_template_that_takes_one_system_message(server):
    messages = [
        {"role": "system", "content": "a"},
        *user("b"),
        {"role": "developer", "content": "c"},
    ]
    tokens = server.post("/tokenize", json={"messages": messages}).json()["tokens"]
    assert thinking_tokenizer().decode(tokens) == "[system]a[user]b[user]c[assistant]<think>"


@pytest.mark.parametrize(
    "text",
    [
        "<function=f>\n<parameter=a>\nb\n</parameter>\n</function>",
        "<tool_call><function=f>< parameter = a>b< / parameter ></function></tool_call>",
    ],
)
def test_calls_without_their_wrapper_or_with_spaces(text):
    functions = [{"name": "f", "parameters": {"properties": {"a": {"type": "string"}}}}]
    for known in (functions, ()):
        pieces = parse(text, syntax=XmlCalls, functions=known)
        assert pieces == [("call", "f"), ("arguments", '{"a": "b"}')]


def test_an_image_is_refused(server):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}
    with pytest.raises(openai.BadRequestError, match="remove the image_url"):
        server.openai.chat.completions.create(model="tiny", messages=user([image]))
