"""The effort reaches the template, and a thought ends at its budget."""

import json

import pytest

from tests.checkpoints import THINKING_TEMPLATE
from tests.server.chat.test_turn import EACH, render
from tests.servers import threaded_server, user

PRINTS = "{{ reasoning_effort | default('medium') }}" + EACH
INSISTS = (
    "{% if reasoning_effort is defined and reasoning_effort not in ('none', 'high') %}"
    "{{ raise_exception('no') }}{% endif %}{{ reasoning_effort }}" + EACH
)


@pytest.mark.parametrize(
    ("template", "effort", "expected"),
    [
        (PRINTS, "low", "low"),
        (PRINTS, "none", "low"),
        (PRINTS, "max", "high"),
        (INSISTS, "low", "high"),
        (INSISTS, "none", "none"),
        ("{{ 'deep' if thinking }}" + EACH, "low", "deep"),
        ("{{ 'deep' if thinking }}" + EACH, "none", ""),
    ],
    ids=lambda value: value[:9],
)
def test_the_template_gets_an_effort_that_it_takes(tiny, template, effort, expected):
    assert render(tiny, template, user("a"), reasoning_effort=effort) == f"{expected}[user]a"


def test_messages_passes_on_its_effort(tiny, requests):
    with threaded_server(tiny, chat={"chat_template": PRINTS}) as client:
        body = {"messages": user("a"), "output_config": {"effort": "high"}}
        for kind in ("adaptive", "between_tools"):
            reply = client.ok("/v1/messages", max_tokens=0, thinking={"type": kind}, **body)
            assert (reply["content"], reply["stop_reason"]) == ([], "max_tokens")
        assert [*map(client.prompt_text, requests)] == ["high[user]a", "low[user]a"]


@pytest.mark.parametrize(("budget", "thought"), [(4, "abc"), (5, "abc🦉"), (99, "abc🦉 and more")])
def test_a_thought_ends_at_its_budget(thinker, think, budget, thought):
    think("<think>abc🦉 and more</think>Yes")
    thinking = {"type": "enabled", "budget_tokens": budget}
    reply = thinker.ok("/v1/messages", messages=user("a"), max_tokens=40, thinking=thinking)
    assert [block["type"] for block in reply["content"]] == ["thinking", "text"]
    assert reply["content"][0]["thinking"] == thought


def test_a_budget_leaves_a_reply_without_a_thought_alone(thinker, think):
    think("A long answer")
    [choice] = thinker.chat(thinking_token_budget=2)["choices"]
    assert choice["message"]["content"] == "A long answer"


def test_a_structured_answer_follows_a_thought_whose_marks_are_text(tiny):
    chat = {
        "chat_template": THINKING_TEMPLATE,
        "default_chat_template_kwargs": {"opening": "<think>"},
    }
    body = {"thinking_token_budget": 9, "structured_outputs": {"json": {"const": [1]}}, "seed": 1}
    with threaded_server(tiny, chat=chat, speculative_config={"method": "ngram"}) as client:
        message = client.chat(max_tokens=40, **body)["choices"][0]["message"]
    assert 0 < len(message["reasoning"].encode()) < 17 and json.loads(message["content"]) == [1]
