"""The tool calls of Granite, Phi, Mistral and SmolLM3, under small templates of the same form."""

import json

import pytest

from corelm.configs.chat import ChatConfig
from corelm.server.chat.conversation import TurnRequest
from corelm.server.chat.parsers.base import Thinking
from corelm.server.chat.parsers.list_calls import GraniteCalls, MistralCalls, PhiCalls
from corelm.server.chat.template import ChatTemplate
from corelm.server.text.tokenizer import Tokenizer
from tests.checkpoints import byte_tokenizer, write_tiny
from tests.servers import threaded_server, user

TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "f",
            "parameters": {"properties": {"a": {"enum": [1]}}, "required": ["a"]},
        },
    }
]
CALL = '{"name": "f", "arguments": {"a": 1}}'
LISTED = "{{ tools | tojson if tools }}"
TURNS = "{% for m in messages %}<{{ m.role }}>{{ m.content }}MORE{% endfor %}<assistant>"
NINE = "{{ raise_exception('nine') if ID | length != 9 }}"
MISTRAL = "{% for c in m.tool_calls %}[TOOL_CALLS]{{ c.function.name }}ARGUMENTS"
MISTRAL += NINE.replace("ID", "c.id") + "{% endfor %}"
MISTRAL += "{% if m.role == 'tool' %}" + NINE.replace("ID", "m.tool_call_id") + "{% endif %}"
# Special tokens, template, a reply with two calls, and what the next prompt shows of them.
FORMS = {
    "granite": (
        ["<|tool_call|>"],
        "{# <|tool_call|> #}" + LISTED + TURNS.replace("MORE", ""),
        f"<|tool_call|>[{CALL}, {CALL}]",
        f"<assistant><|tool_call|>[{CALL}, {CALL}]<tool>done",
    ),
    "phi": (
        ["<|tool_call|>", "<|/tool_call|>"],
        TURNS.replace("MORE", "{{ '<|tool|>' + m.tools + '<|/tool|>' if m.tools }}"),
        f"<|tool_call|>[{CALL}, {CALL}]<|/tool_call|>",
        f"<|/tool|><user>Hi<assistant><|tool_call|>[{CALL}, {CALL}]<|/tool_call|><tool>done",
    ),
    "mistral": (
        ["[TOOL_CALLS]"],
        LISTED + TURNS.replace("MORE", MISTRAL.replace("ARGUMENTS", "")),
        f"[TOOL_CALLS] [{CALL}, {CALL}]",
        "[TOOL_CALLS]f<tool>done",
    ),
    "later mistral": (
        ["[TOOL_CALLS]", "[ARGS]", "[CALL_ID]"],
        LISTED + TURNS.replace("MORE", MISTRAL.replace("ARGUMENTS", "[ARGS]")),
        '[TOOL_CALLS]f[ARGS]{"a": 1}[TOOL_CALLS]f[ARGS]{"a": 1}',
        "[TOOL_CALLS]f[ARGS]<tool>done",
    ),
    "smollm3": (
        [],
        "{# <tool_call> #}" + LISTED + TURNS.replace("MORE", ""),
        "\n".join([f"<tool_call>\n{CALL}\n</tool_call>"] * 2),
        f"<tool_call>\n{CALL}\n</tool_call><tool>done",
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_loop_of_calls(tmp_path, script, requests, form):
    special, template, reply, shown = FORMS[form]
    write_tiny(tmp_path)
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(special, special_tokens=True)
    tokenizer.chat_template = template
    tokenizer.save_pretrained(tmp_path)
    script(reply, tokenizer)
    with threaded_server(tmp_path) as client:
        for choice in ("auto", "required"):
            message = client.chat(tools=TOOLS, tool_choice=choice)["choices"][0]["message"]
            calls = [call["function"] for call in message["tool_calls"]]
            assert [(c["name"], json.loads(c["arguments"])) for c in calls] == [("f", {"a": 1})] * 2
            assert not message["content"]
        script("Prose.", tokenizer)
        forced = client.chat(tools=TOOLS, tool_choice=TOOLS[0], max_tokens=200, seed=0)
        assert len(forced["choices"][0]["message"]["tool_calls"]) == 1
        result = {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": "done"}
        answer = client.chat(messages=[*user("Hi"), message, result], tools=TOOLS)
        assert answer["choices"][0]["message"]["content"] == "Prose."
        assert shown in client.prompt_text(requests[-1])


@pytest.mark.parametrize(
    ("parser", "text"),
    [
        (MistralCalls, f"[TOOL_CALLS][{CALL}][TOOL_CALLS] [{CALL}]\n\nDone."),
        (GraniteCalls, f"<tool_call>[{CALL}, {CALL}] Done."),
        (PhiCalls, f"functools[{CALL}]<|tool_call|>[{CALL}]<|/tool_call|>Done."),
    ],
)
def test_a_list_ends_at_its_bracket(parser, text):
    pieces = parser(Thinking.OFF).feed(text, is_last=True)
    assert [piece.text for piece in pieces] == [*["f", '{"a": 1}'] * 2, "Done."]


# As Mistral's and Gemma's do, it insists on turns, and shows the system only in a last user turn.
STRICT = """{% set said = messages | rejectattr('role', 'in', ['system', 'tool'])
    | rejectattr('tool_calls') | list %}
{%- for m in said %}
{{- raise_exception('alternate') if (m.role == 'user') != (loop.index0 is even) }}
{%- endfor %}
{%- for m in messages if m.role != 'system' %}<{{ m.role }}>
{{- messages[0].content + '|' if loop.last and m.role == 'user' and messages[0].role == 'system' }}
{{- m.content }}CALLS{% endfor %}"""


@pytest.mark.parametrize(
    ("calls", "last", "expected"),
    [
        (
            "{{ m.tool_calls | map(attribute='function.name') | join }}",
            [],
            "<user>S\n\nHi<assistant>f<tool>done",
        ),
        (
            "{{ m.tool_calls | map(attribute='function.name') | join }}",
            user("More"),
            "<tool>done<assistant><user>S|More",
        ),
        ("", user("More"), "returned: done\n\nMore"),
    ],
)
def test_a_strict_template_gets_every_turn(tiny, calls, last, expected):
    source = "{# [TOOL_CALLS] #}" + (LISTED if calls else "") + STRICT.replace("CALLS", calls)
    call = {"id": "1", "function": {"name": "f", "arguments": "{}"}}
    messages = [{"role": "system", "content": "S"}, *user("Hi")]
    messages += [{"role": "assistant", "tool_calls": [call]}]
    messages += [{"role": "tool", "tool_call_id": "1", "content": "done"}, *last]
    template = ChatTemplate(Tokenizer(tiny), ChatConfig(chat_template=source))
    assert template.render(TurnRequest(messages=messages)).endswith(expected)


def test_a_strict_template_takes_a_greeting(tiny):
    template = ChatTemplate(Tokenizer(tiny), ChatConfig(chat_template=STRICT.replace("CALLS", "")))
    messages = [{"role": "assistant", "content": "Hello"}, *user("Hi")]
    assert template.render(TurnRequest(messages=messages)).endswith(
        "<user><assistant>Hello<user>Hi"
    )
