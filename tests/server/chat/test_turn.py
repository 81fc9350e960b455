"""A turn can be planned from a tokenizer alone, with no engine and no server."""

import pytest

from corelm.configs.chat import ChatConfig
from corelm.server.chat.conversation import TurnRequest
from corelm.server.chat.parsers.base import Piece
from corelm.server.chat.parsers.json_calls import HermesCalls
from corelm.server.chat.parsers.registry import CALL_PARSERS
from corelm.server.chat.template import ChatTemplate
from corelm.server.chat.turn import plan_turn
from corelm.server.text.tokenizer import Tokenizer
from tests.servers import threaded_server, user


class BracketCalls(HermesCalls):
    open, close = "[call]", "[/call]"


def test_a_registered_parser_is_detected_and_gives_the_grammar(tiny, monkeypatch):
    monkeypatch.setitem(CALL_PARSERS, "brackets", BracketCalls)
    settings = ChatConfig(
        chat_template="{# [call] #}{{ tools[0].function.name }} {{ messages[0].content }}"
    )
    template = ChatTemplate(Tokenizer(tiny), settings)
    tools = [{"function": {"name": "f"}}]
    turn = plan_turn(template, TurnRequest(messages=user("a"), tools=tools, tool_choice="required"))
    assert turn.prompt == "f a" and "[/call]" in turn.grammar.serialize()
    pieces = turn.parser().feed('[call]{"name": "f", "arguments": {}}[/call]', is_last=True)
    assert pieces == [Piece("call", "f"), Piece("arguments", "{}")]


EACH = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
OTHERS = "{% for m in messages if m.role != 'system' %}[{{ m.role }}]{{ m.content }}{% endfor %}"
FIRST_SYSTEM = "{{ messages[0].content if messages[0].role == 'system' }}"


def render(folder, template, messages, **more):
    template = ChatTemplate(Tokenizer(folder), ChatConfig(chat_template=template))
    return template.render(TurnRequest(messages=messages, **more))


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (EACH, "[system]A[user]a[system]B[user]b"),
        (FIRST_SYSTEM + OTHERS, "A[user]a[user]B[user]b"),
        (OTHERS, "[user]A\n\na[user]B[user]b"),
    ],
)
def test_no_system_message_is_dropped(tiny, template, expected):
    first, second = ({"role": "system", "content": text} for text in "AB")
    assert render(tiny, template, [first, *user("a"), second, *user("b")]) == expected


def test_tools_reach_a_template_that_prints_only_past_calls(tiny):
    template = EACH + "{% for m in messages %}{{ m.tool_calls }}{% endfor %}"
    assert "sundial" in render(tiny, template, user("a"), tools=[{"function": {"name": "sundial"}}])


@pytest.mark.parametrize("opening", ["", "<think>\n"])
@pytest.mark.parametrize("thought", ["<think>\nFirst,", "<think>a</think>b"])
def test_a_thought_is_continued_as_it_stands(tiny, opening, thought):
    respaced = EACH.replace("m.content", "m.content.replace('</think>', '\\n</think>')")
    template = f"{respaced}[assistant]{{{{ {opening!r} }}}}"
    messages = [*user("a"), {"role": "assistant", "content": thought}]
    prompt = render(tiny, template, messages, continue_final_message=True)
    assert prompt == f"[user]a[assistant]{thought}"


@pytest.mark.parametrize(
    ("said", "shown"), [("Write </think> last", "Write </think> last"), ("<think>a</think>b", "b")]
)
def test_only_a_thought_is_dropped_from_an_earlier_reply(tiny, said, shown):
    template = (
        "{% for m in messages %}[{{ m.content if m.reasoning_content is string "
        "else m.content.split('</think>')[-1] }}]{% endfor %}"
    )
    messages = [*user("q"), {"role": "assistant", "content": said}, *user("r")]
    assert render(tiny, template, messages) == f"[q][{shown}][r]"


def test_a_turn_ends_at_the_templates_mark_even_if_that_is_no_token(tiny, script):
    chatml = "{% for m in messages %}<|im_start|>{{ m.content }}<|im_end|>{% endfor %}"
    script("yes<|im_end|><|im_start|>no")
    with threaded_server(tiny, chat={"chat_template": chatml}) as client:
        [choice] = client.ok("/v1/chat/completions", messages=user("a"))["choices"]
    assert choice["message"]["content"] == "yes"
    assert (choice["finish_reason"], choice.get("stop_reason")) == ("stop", None)
