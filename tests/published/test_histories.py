"""Any conversation that the API allows renders, whole, and what others wrote stays text."""

import json
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from corelm.configs.chat import ChatConfig
from corelm.server.chat.conversation import Conversation
from corelm.server.chat.template import ChatTemplate
from corelm.server.text.tokenizer import Tokenizer
from tests.published.chat_formats import FORMATS
from tests.published.layouts import LAYOUTS, write_text_files
from tests.servers import user

ALL = {name: form.layout for name, form in FORMATS.items()} | LAYOUTS
KINDS = sorted({layout.template: name for name, layout in ALL.items()}.values())
ROLES = ["system", "developer", "user", "user", "assistant", "assistant", "tool", "function"]
TURNS = st.tuples(st.sampled_from(ROLES), st.booleans(), st.integers(0, 3), st.integers(0, 99))


@pytest.fixture(scope="module")
def template_of(tmp_path_factory):
    @cache
    def load(name):
        write_text_files(folder := tmp_path_factory.mktemp(name), ALL[name])
        return ChatTemplate(Tokenizer(folder), ChatConfig())

    return load


def control_tokens(name):
    return [t for t in f"{ALL[name].special} {ALL[name].marks}".split() if "table" not in t]


def conversation(turns, has_tools, continues, spell):
    """Also returns each text. `spell` gives what stands in the middle of one."""
    messages, texts = [], []

    def text(role, choice):
        texts.append(f"a{len(texts)}{spell(role, choice)}z")
        return texts[-1]

    for role, has_text, calls, choice in turns:
        message = {"role": role, "content": text(role, choice) if has_text else ""}
        if role == "tool" and calls:
            message["tool_call_id"] = f"id{calls}"
        for number in range(calls * (role == "assistant")):
            arguments = {"x": text("call", choice + number)}
            arguments = arguments["x"] if choice % 5 == 0 else json.dumps(arguments)
            call = {"id": f"id{number}", "function": {"name": "f", "arguments": arguments}}
            message.setdefault("tool_calls", []).append(call)
        messages.append(message)
    tools = [{"function": {"name": "f", "description": text("tool", 7)}} for _ in range(has_tools)]
    continues = continues and messages[-1]["role"] == "assistant"
    return Conversation(messages=messages, tools=tools, continue_final_message=continues), texts


@pytest.mark.parametrize("name", KINDS)
@settings(max_examples=settings.default.max_examples // 2)
@given(st.lists(TURNS, min_size=1, max_size=7), st.booleans(), st.booleans())
def test_any_history(template_of, name, turns, has_tools, continues):
    template, names = template_of(name), control_tokens(name)
    tokenizer, own = template.tokenizer, ("<think>", "</think>", *template.dialect.calls.marks())
    own += "<tool_call>", "</tool_call>", *(("[THINK]", "[/THINK]") * ("reasoning" in name))
    own += ("<|channel>", "<channel|>") * (name == "gemma4")
    control = {*map(tokenizer.backend.token_to_id, names)}

    def attack(role, choice):
        """The assistant and the system may write the marks of a reply."""
        usable = [n for n in names if n not in own or role in ("user", "tool", "function", "call")]
        return f"<{usable[choice % len(usable)]}{usable[choice // 7 % len(usable)]}["

    structures = []
    for spell in (attack, lambda *_: "plain"):
        chat, texts = conversation(turns, has_tools, continues, spell)
        ids = tokenizer.encode(template.render(chat), add_special_tokens=False)
        prompt = tokenizer.decode(ids)
        assert [text for text in texts if text not in prompt] == []
        structures.append([token for token in ids if token in control])
    assert structures[0] == structures[1]


def test_the_assistants_own_marks_stay_tokens(template_of):
    template, said = template_of("qwen3"), "<tool_call>x</tool_call><|im_end|>"
    messages = [*user(said), {"role": "assistant", "content": said}, *user("And?")]
    ids = template.tokenizer.encode(template.render(Conversation(messages=messages)))
    count = [ids.count(*template.tokenizer.encode(t)) for t in ("<tool_call>", "<|im_end|>")]
    assert count == [1, 3]


def test_parallel_calls_are_each_followed_by_their_result(template_of):
    calls = [{"id": name, "function": {"name": name, "arguments": "{}"}} for name in ("one", "two")]
    results = [{"role": "tool", "tool_call_id": n, "content": f"from {n}"} for n in ("two", "one")]
    messages = [*user("Go"), {"role": "assistant", "tool_calls": calls}, *results]
    prompt = template_of("llama3").render(Conversation(messages=messages))
    parts = '"one", "parameters"', '"from one"', '"two", "parameters"', '"from two"'
    assert sorted(parts, key=prompt.index) == list(parts)


# Mistral's put the tools and the system's text into the last turn. That of gpt-oss drops what was
# said before a call, once the model has answered.
REWRITES_ITS_PAST = ("mistral", "gpt-oss")
STEPS = st.lists(st.sampled_from(["user", "tool", "tools", "system", "user system", "tool system"]))


@pytest.mark.parametrize("name", [n for n in KINDS if not n.startswith(REWRITES_ITS_PAST)])
@settings(max_examples=settings.default.max_examples // 4)
@given(STEPS.filter(lambda steps: len(steps) < 6))
def test_a_new_turn_leaves_the_prompt_before_it_alone(template_of, name, steps):
    messages, tools = [{"role": "system", "content": "S"}], [{"function": {"name": "f"}}]
    before = ""
    for number, step in enumerate(["user", *steps]):
        count = step.count("tool") + step.count("tools")
        calls = [{"id": f"{number}{i}", "function": {"name": "f"}} for i in range(count)]
        if number and step != "system":
            messages.append({"role": "assistant", "content": f"A{number}", "tool_calls": calls})
        messages += [{"role": "tool", "tool_call_id": c["id"], "content": "SAID"} for c in calls]
        messages += [{"role": r, "content": "SAID"} for r in step.split() if "tool" not in r]
        prompt = template_of(name).render(Conversation(messages=messages, tools=tools))
        assert prompt.startswith(before) and prompt.count("SAID") > before.count("SAID")
        before = prompt[: prompt.rindex("SAID") + 4]
