"""Each family's reasoning and calls, through a server whose model says what the test wants."""

import json
from contextlib import contextmanager
from functools import cache

import pytest

from corelm.configs.chat import ChatConfig
from corelm.configs.errors import StartError
from corelm.server.chat.conversation import Conversation
from corelm.server.chat.template import ChatTemplate
from corelm.server.text.tokenizer import TOKEN_BREAK, Tokenizer
from tests.published.chat_formats import ARGUMENTS, FORMATS
from tests.published.layouts import write_published, write_text_files
from tests.scripts import scripted
from tests.servers import threaded_server, user

SCHEMA = {"type": "object", "required": ["city", "days"]}
SCHEMA["properties"] = {"city": {"enum": ["Oslo", "Rome"]}, "days": {"enum": [1, 2], "default": 1}}
FUNCTION = {"name": "weather", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": FUNCTION}]
NAMED = {"type": "function", "function": {"name": "weather"}}
CALL = ("weather", json.loads(ARGUMENTS))


class Model:
    def __init__(self, name, client):
        self.name, self.client, self.form = name, client, FORMATS[name]
        self.tokenizer = client.service.tokenizer
        self.thought = "Hmm" if self.form.thought else ""

    @contextmanager
    def saying(self, text, is_call=False):
        """It thinks first, if it can. If its turn does not end, it rambles on."""
        end = (is_call and self.form.call_end) or self.form.layout.turn_end
        with scripted(self.tokenizer.encode(f"{self.form.thought}{text}{end}!", False)):
            yield

    def chat(self, **body):
        """The thought, the text, the calls and the finish reason."""
        body = {"messages": user("Hi"), "reasoning_effort": "low", "max_tokens": 300} | body
        [choice] = self.client.chat(**body)["choices"]
        message = choice["message"]
        calls = [_call(call["function"]) for call in message.get("tool_calls", ())]
        return message["reasoning"] or "", message["content"] or "", calls, choice["finish_reason"]

    def events(self, path, **body):
        lines = self.client.post(path, json=body | {"stream": True}).text.splitlines()
        return [json.loads(line[6:]) for line in lines if line.startswith("data: {")]


def _call(function):
    return function["name"], json.loads(function["arguments"])


@pytest.fixture(scope="module", params=FORMATS)
def model(request, tmp_path_factory):
    folder = write_published(tmp_path_factory.mktemp("format"), FORMATS[request.param].layout)
    with threaded_server(folder, dtype="float32", max_model_len=2048) as client:
        yield Model(request.param, client)


def test_an_answer_follows_its_thought(model):
    with model.saying(f"{model.form.answer}It is sunny."):
        for body in ({}, {"tools": TOOLS}, {"tools": TOOLS, "tool_choice": "none"}):
            assert model.chat(**body) == (model.thought, "It is sunny.", [], "stop")
        strict = [{"function": FUNCTION | {"strict": True}}]
        assert model.chat(tools=strict) == (model.thought, "It is sunny.", [], "stop")


def test_a_call_is_read_and_its_grammar_allows_it(model):
    strict = [{"function": FUNCTION | {"strict": True}}]
    with model.saying(model.form.call, is_call=True):
        for body in ({}, {"tool_choice": "required"}, {"tools": strict}):
            assert model.chat(**{"tools": TOOLS} | body) == (
                model.thought,
                "",
                [CALL],
                "tool_calls",
            )
        assert model.chat(tools=TOOLS, tool_choice=NAMED) == (model.thought, "", [CALL], "stop")
        assert model.chat(tools=TOOLS, tool_choice="none", max_tokens=60)[2] == []


def test_two_calls(model):
    count = 1 if model.name == "gpt-oss" else 2  # there, a call ends the turn
    with model.saying(model.form.two_calls or model.form.call * count, is_call=True):
        for choice in ("auto", "required"):
            reply = model.chat(tools=TOOLS, tool_choice=choice)
            assert reply == (model.thought, "", [CALL] * count, "tool_calls")


def test_a_call_is_forced_on_a_model_that_would_answer(model):
    with model.saying(f"{model.form.answer}No."):
        thought, text, [(name, arguments)], _ = model.chat(tools=TOOLS, tool_choice=NAMED, seed=1)
    assert (thought, text, name) == (model.thought, "", "weather")
    assert arguments["city"] in ("Oslo", "Rome") and arguments["days"] in (1, 2)


def test_structured_output_follows_the_thought(model):
    body = {"structured_outputs": {"json": SCHEMA | {"additionalProperties": False}}, "seed": 1}
    with model.saying(model.form.answer + ARGUMENTS):
        assert model.chat(**body) == (model.thought, ARGUMENTS, [], "stop")
    with model.saying(f"{model.form.answer}No."):
        assert json.loads(model.chat(**body)[1]).keys() == {"city", "days"}


def test_a_budget_ends_the_thought(model):
    start = model.form.thought.partition("Hmm")[0]
    with scripted(model.tokenizer.encode(start + "~" * 90, False)):
        body = {"structured_outputs": {"choice": ["Yes"]}, "thinking_token_budget": 20}
        thought, *rest = model.chat(**body)
    assert rest == ["Yes", [], "stop"] and set(thought) == set("~" * bool(model.thought))


def test_a_call_streams_on_chat(model):
    body = {"messages": user("Hi"), "tools": TOOLS, "reasoning_effort": "low"}
    with model.saying(model.form.call, is_call=True):
        deltas = [e["choices"][0]["delta"] for e in model.events("/v1/chat/completions", **body)]
    parts = [call["function"]["arguments"] for d in deltas for call in d.get("tool_calls", ())]
    assert json.loads("".join(parts)) == CALL[1] and (len(parts) > 3 or model.name == "granite3.1")
    assert "".join(d.get("reasoning", "") + d.get("content", "") for d in deltas) == model.thought


def test_responses_and_their_way_back(model, requests):
    body = {"input": "Hi", "tools": [{"type": "function", **FUNCTION}]}
    body["reasoning"] = {"effort": "low"}
    with model.saying(model.form.call, is_call=True):
        whole = model.client.ok("/v1/responses", **body)
        streamed = model.events("/v1/responses", **body)[-1]["response"]
    for response in (whole, streamed):
        *thoughts, call = response["output"]
        assert "".join(item["content"][0]["text"] for item in thoughts) == model.thought
        assert (_call(call), response["status"]) == (CALL, "completed")
        counted = response["usage"]["output_tokens_details"]["reasoning_tokens"]
        assert bool(counted) == bool(model.thought)
    result = {"type": "function_call_output", "call_id": call["call_id"], "output": "Sunny"}
    body["input"] = [*user("Hi"), *streamed["output"], result]
    with model.saying(f"{model.form.answer}Fine."):
        assert (
            model.client.ok("/v1/responses", **body)["output"][-1]["content"][0]["text"] == "Fine."
        )
    prompt = model.client.prompt_text(requests[-1])
    if model.name not in ("olmo2", "gpt-oss"):  # these have it in other words
        assert model.form.call in prompt
    assert "Sunny" in prompt.rpartition("Oslo")[2]
    assert ("Hmm" in prompt) == (bool(model.thought) and model.name != "olmo3 think")


def test_anthropics_messages(model):
    body = {"messages": user("Hi"), "max_tokens": 300, "thinking": {"type": "adaptive"}}
    body["tools"] = [{"name": "weather", "input_schema": SCHEMA}]
    with model.saying(model.form.call, is_call=True):
        whole = model.client.ok("/v1/messages", **body)
        events = model.events("/v1/messages", **body, tool_choice={"type": "any"})
    *thoughts, call = whole["content"]
    assert "".join(block["thinking"] for block in thoughts) == model.thought
    assert ((call["name"], call["input"]), whole["stop_reason"]) == (CALL, "tool_use")
    deltas = [event["delta"] for event in events if "delta" in event]
    assert "".join(delta.get("thinking", "") for delta in deltas) == model.thought
    assert json.loads("".join(delta.get("partial_json", "") for delta in deltas)) == CALL[1]


def test_an_answer_is_continued(model):
    messages = [*user("Hi"), {"role": "assistant", "content": "It is"}]
    with scripted(model.tokenizer.encode(f" sunny.{model.form.layout.turn_end}!", False)):
        reply = model.chat(messages=messages, continue_final_message=True)
    assert reply == ("", " sunny.", [], "stop")


def test_vllms_flags_choose_what_the_template_does(model):
    reasoning, calls = model.form.flags
    settings = ChatConfig(reasoning_parser=reasoning, tool_call_parser=calls)
    assert (
        ChatTemplate(model.tokenizer, settings).dialect
        == model.client.service.chat_template.dialect
    )


@pytest.fixture(scope="module")
def tokenizer_of(tmp_path_factory):
    @cache
    def load(name):
        write_text_files(folder := tmp_path_factory.mktemp("text"), FORMATS[name].layout)
        return Tokenizer(folder)

    return load


@pytest.fixture
def render(tokenizer_of):
    def prompt(name, *messages, **more):
        template = ChatTemplate(tokenizer_of(name), ChatConfig())
        return template.render(Conversation(messages=messages, **more)).replace(TOKEN_BREAK, "")

    return prompt


def said(role, content="", **more):
    return {"role": role, "content": content, **more}


def calling(*names, **more):
    return said("assistant", tool_calls=[{"id": n, "function": {"name": n}} for n in names], **more)


def result(name):
    return said("tool", f"from {name}", tool_call_id=name)


@pytest.mark.parametrize(
    ("effort", "shown"), [(None, "medium"), ("none", "low"), ("high", "high"), ("max", "high")]
)
def test_gpt_oss_gets_the_nearest_effort(render, effort, shown):
    assert f"Reasoning: {shown}" in render("gpt-oss", *user("Hi"), reasoning_effort=effort)


def test_gpt_oss_keeps_a_rounds_thoughts_preambles_and_calls(render):
    opening = said("system", "One."), said("developer", "Two."), *user("Go")
    turn = calling("f", "g", content="Wait.", reasoning="Hmm"), result("g"), result("f")
    prompt = render("gpt-oss", *opening, *turn, tools=TOOLS)
    parts = "One.\n\nTwo.", "<|channel|>analysis<|message|>Hmm<|end|><|start|>assistant"
    parts += ("<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant to=functions.f",)
    parts += "functions.f to=assistant", "from f", "to=functions.g", "functions.g to=", "from g"
    assert sorted(parts, key=prompt.index) == list(parts)
    later = render(
        "gpt-oss", *opening, *turn, said("assistant", "Done"), *user("And?"), tools=TOOLS
    )
    assert "Hmm" not in later and "Wait." in later and "to=functions.g" in later


def test_gemma_is_asked_for_a_reply_after_a_call_with_text(render):
    prompt = render("gemma4", *user("Go"), calling("f", content="Wait."), result("f"))
    assert prompt.endswith("Wait.<turn|>\n<|turn>model\n<|channel>thought\n<channel|>")
    assert render("gemma4", *user("Go"), calling("f"), result("f")).endswith("<tool_response|>")
    history = *user("Go"), calling("f", content="Wait."), result("f")
    prompt = render("gemma4", *history, reasoning_effort="low")
    assert prompt.endswith("Wait.<turn|>\n<|turn>model\n")


@pytest.mark.parametrize("thinking", ["So", [{"type": "text", "text": "So"}]])
def test_mistrals_parts_of_thinking_reach_the_prompt(render, thinking):
    thought, texts = {"type": "thinking", "thinking": thinking}, [{"type": "text", "text": "B"}]
    history = said("system", [*texts, thought, *texts]), *user("Go")
    history += said("assistant", [thought, *texts]), *user("And?")
    prompt = render("ministral3 reasoning", *history)
    assert "B[THINK]So[/THINK]B" in prompt and "[/INST][THINK]So[/THINK]B" in prompt
    assert "Left out" not in render("gemma4", *history)


def test_a_stop_string_does_not_match_a_hidden_header(model):
    with model.saying(f"{model.form.answer}It is final."):
        reply = model.chat(stop=["assistant", "analysis", "final"])
    assert reply == (model.thought, "It is ", [], "stop")


@pytest.mark.parametrize("model", ["gpt-oss"], indirect=True)
@pytest.mark.parametrize("header", ["<|channel|>final<|message|>", "<|channel|>final "])
def test_a_stop_string_matches_no_part_of_a_harmony_mark(model, header):
    with model.saying(f"{header}The end."):
        assert model.chat(stop=["end", "start", "|"]) == ("Hmm", "The ", [], "stop")


@pytest.mark.parametrize(
    ("name", "thought"),
    [("gemma4", "<|channel>thought\nSo"), ("ministral3 reasoning", "[THINK]So")],
)
def test_a_thought_is_continued(render, name, thought):
    prompt = render(name, *user("Go"), said("assistant", thought), continue_final_message=True)
    assert (
        prompt == render(name, *user("Go")).removesuffix("<|channel>thought\n<channel|>") + thought
    )


def test_ministral_keeps_its_calls_when_the_user_speaks_after_a_result(render):
    prompt = render(
        "ministral3", *user("Go"), calling("f"), result("f"), *user("Stop"), tools=TOOLS
    )
    assert prompt.endswith("[TOOL_RESULTS]from f[/TOOL_RESULTS] </s>[INST]Stop[/INST]")


def test_olmo_think_gets_tools_and_results_in_its_own_places(render):
    prompt = render("olmo3 think", *user("Go"), calling("f"), result("f"), tools=TOOLS)
    assert f"<functions>{json.dumps(TOOLS)}</functions>" in prompt
    assert "f()</function_calls><|im_end|>\n<|im_start|>environment\nfrom f" in prompt


def test_olmos_first_system_text_outlasts_a_late_one(render):
    assert render("olmo3", *user("Go"), said("system", "Now"), *user("On")).startswith(
        render("olmo3", *user("Go"), add_generation_prompt=False)
    )


def test_half_of_harmony_is_refused(tokenizer_of):
    with pytest.raises(StartError, match="or neither"):
        ChatTemplate(tokenizer_of("gpt-oss"), ChatConfig(reasoning_parser="qwen3"))
