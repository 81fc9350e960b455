import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import pydantic
import pytest

from corelm import SamplingParams, StructuredOutputsParams
from corelm.model.sampling.bitmask import bitmask
from corelm.server.engine.constraints import Constraints
from tests.checkpoints import VOCAB_SIZE, byte_tokenizer, eager
from tests.servers import threaded_server, undisturbed, user, wait_until


class Verdict(pydantic.BaseModel):
    fine: bool


@pytest.mark.parametrize(
    ("rule", "pattern"),
    [
        (
            {"json": Verdict.model_json_schema() | {"additionalProperties": False}},
            r'\{"fine": ?\w+\}',
        ),
        ({"json": '{"enum": [1, 22]}'}, "1|22"),
        ({"regex": "é/[0-9]{3}"}, "é/[0-9]{3}"),
        ({"choice": ['a"b', "🦩"]}, 'a"b|🦩'),
        ({"grammar": 'root ::= "x" [0-9]'}, r"x\d"),
        ({"grammar": 'start: "y" /[a-c]/'}, "y[a-c]"),
    ],
)
@pytest.mark.parametrize("sampling", [{"temperature": 0}, {"top_k": 20}, {"min_tokens": 30}])
def test_every_kind_of_rule(client, rule, pattern, sampling):
    body = {"prompt": "a", "n": 2, "seed": 1, "max_tokens": 40, "structured_outputs": rule}
    choices = client.complete(**body, **sampling)["choices"]
    for choice in choices:
        assert re.fullmatch(pattern, choice["text"]) and choice["finish_reason"] == "stop"
    from_full_head = client.complete(**body, **sampling, logprobs=0)["choices"]
    assert [c["text"] for c in from_full_head] == [c["text"] for c in choices]


@pytest.mark.parametrize(("effort", "reasoning"), [("low", "Not {json}."), ("none", None)])
def test_the_schema_starts_after_the_reasoning(thinker, think, effort, reasoning):
    think("<think>Not {json}.</think>\n\nI would rather chat")
    [choice] = thinker.openai.chat.completions.parse(
        model="tiny", messages=user("Hi"), response_format=Verdict, reasoning_effort=effort
    ).choices
    assert isinstance(choice.message.parsed, Verdict) and choice.message.reasoning == reasoning


def test_reasoning_marks_that_are_plain_text(tiny, script):
    script("<think>a<b</think>\n\nno")
    with threaded_server(tiny, chat={"reasoning_parser": "qwen3"}) as client:
        message = client.chat(structured_outputs={"choice": ["yes"]})["choices"][0]["message"]
    assert (message["reasoning"], message["content"]) == ("a<b", "yes")


def test_no_loop_on_whitespace(client):
    blanks = client.ok("/tokenize", prompt=" \n\t\r", add_special_tokens=False)["tokens"]
    rule = {"json": {"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 2}}
    reply = client.complete(
        prompt="a", max_tokens=30, structured_outputs=rule, logit_bias=dict.fromkeys(blanks, 100)
    )
    assert len(json.loads(reply["choices"][0]["text"])) == 2


def test_json_object(client, script):
    script('{"a": [1]} and more')
    reply = client.chat(response_format={"type": "json_object"})
    assert reply["choices"][0]["message"]["content"] == '{"a": [1]}'


def test_a_slow_grammar_stalls_no_other_request(client, monkeypatch):
    entered, release, advance = threading.Event(), threading.Event(), Constraints._advance

    def slow(*args):
        entered.set()
        release.wait(60)
        return advance(*args)

    monkeypatch.setattr(Constraints, "_advance", slow)
    with ThreadPoolExecutor() as pool:
        stuck = pool.submit(client.complete, prompt="a", structured_outputs={"choice": ["yes"]})
        wait_until(entered.is_set)
        assert client.complete(prompt="b", ignore_eos=True)["usage"]["completion_tokens"] == 16
        assert not stuck.done()
        release.set()
        assert stuck.result()["choices"][0]["text"] == "yes"


@pytest.mark.parametrize(
    "body",
    [
        {"structured_outputs": {"json": {"type": "nonsense"}}},
        {"structured_outputs": {"json": "[1"}},
        {"structured_outputs": {"json": {"$ref": "#/nowhere"}}},
        {"structured_outputs": {"regex": "(a"}},
        {"structured_outputs": {"regex": "\ud83e"}},
        {"structured_outputs": {"grammar": "root ::= ("}},
        {"structured_outputs": {"choice": []}},
        {"structured_outputs": {"regex": "a", "choice": ["a"]}},
        {"structured_outputs": {"structural_tag": "x"}},
        {"structured_outputs": {"regex": "a" * 2000000}},
        {"response_format": {"type": "json_schema"}},
        {"response_format": {"type": "structural_tag"}},
        {"guided_json": {"type": "object"}},
    ],
    ids=lambda body: ascii(body)[:60],
)
def test_a_bad_rule_is_refused(client, body):
    with undisturbed(client):
        assert client.refusal("/v1/completions", prompt="a", **body)["param"] == next(iter(body))


def test_rules_that_leave_nothing(client):
    body = {"prompt": "a", "structured_outputs": {"choice": ["yes"]}, "bad_words": ["ye"]}
    assert "no token is allowed" in client.refusal("/v1/completions", **body)["message"]


def test_offline(tiny):
    params = SamplingParams(structured_outputs=StructuredOutputsParams(choice=["yes", "no"]))
    assert eager(tiny).generate("a", params)[0].outputs[0].text in ("yes", "no")


@pytest.mark.parametrize("spare", [1, 40])
def test_a_tokenizer_larger_than_the_model(tiny_copy, requests, spare):
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens([f"<extra{n}>" for n in range(VOCAB_SIZE - len(tokenizer) + spare)])
    tokenizer.save_pretrained(tiny_copy)
    with threaded_server(tiny_copy) as client:
        reply = client.complete(prompt="a", structured_outputs={"choice": ["yes"]})
        assert reply["choices"][0]["text"] == "yes"
        rule = {"grammar": f"start: <[{VOCAB_SIZE - 1}-{VOCAB_SIZE + spare - 1}]>"}
        client.complete(prompt="a", structured_outputs=rule)
    expected = bitmask([VOCAB_SIZE - 1], VOCAB_SIZE)
    assert requests[-1].rules.grammar.first_mask.tolist() == expected.tolist()
