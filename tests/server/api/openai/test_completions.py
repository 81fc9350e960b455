from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.checkpoints import random_tokens
from tests.oracle import transformers_logprobs

PATH = "/v1/completions"


def test_choices_are_ordered_by_prompt_then_sample(client):
    reply = client.complete(prompt=["ab", "cde"], n=2, seed=1, echo=True, ignore_eos=True)
    assert [(c["index"], c["text"][:2]) for c in reply["choices"]] == list(
        enumerate(["ab", "ab", "cd", "cd"])
    )
    assert [reply["usage"][f"{kind}_tokens"] for kind in ("prompt", "completion", "total")] == [
        7,
        64,
        71,
    ]
    assert (reply["object"], reply["model"], reply["id"][:5]) == (
        "text_completion",
        "tiny",
        "cmpl-",
    )


def test_a_stream_adds_up_to_the_whole_reply(client):
    body = {"prompt": ["ab", "c"], "n": 2, "seed": 3, "echo": True, "logprobs": 2, "max_tokens": 30}
    chunks = [chunk["choices"][0] for chunk in client.chunks(PATH, **body)]
    for whole in client.complete(**body)["choices"]:
        parts = [chunk for chunk in chunks if chunk["index"] == whole["index"]]
        assert "".join(part["text"] for part in parts) == whole["text"]
        assert [part["finish_reason"] for part in parts[::-1]] == [whole["finish_reason"]] + [
            None
        ] * (len(parts) - 1)
        for name, values in whole["logprobs"].items():
            assert [value for part in parts for value in part["logprobs"][name]] == values


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_what_lm_eval_sends(client, tiny, max_tokens):
    prompts = [[11, 22, 33], [44, 55]]
    reply = client.complete(
        prompt=prompts, echo=True, logprobs=1, max_tokens=max_tokens, temperature=0
    )
    for prompt, choice in zip(prompts, reply["choices"], strict=True):
        logprobs = choice["logprobs"]
        assert {len(values) for values in logprobs.values()} == {len(prompt) + max_tokens}
        assert logprobs["token_logprobs"][0] is logprobs["top_logprobs"][0] is None
        expected = transformers_logprobs(tiny, [prompt], torch.float32).tolist()
        assert logprobs["token_logprobs"][1 : len(prompt)] == pytest.approx(expected, abs=0.05)
        if max_tokens:
            assert logprobs["token_logprobs"][-1] == max(logprobs["top_logprobs"][-1].values())


def test_prompt_logprobs_repeat_and_hold_few_rows_of_logits(client, monkeypatch):
    head, rows = client.worker.engine.runner.model.lm_head, []
    monkeypatch.setattr(
        head, "forward", lambda x, *rest: rows.append(len(x)) or head.forward_cpu(x, *rest)
    )
    body = {"prompt": random_tokens(400), "echo": True, "logprobs": 1, "temperature": 0}
    first, second = (client.complete(**body)["choices"] for _ in range(2))
    assert first == second and len(first[0]["logprobs"]["tokens"]) == 416
    assert max(rows) <= 48


def test_same_bits_alone_and_among_others(client):
    def run(seed):
        prompt = random_tokens(40) + random_tokens(30 * seed, seed)
        return client.complete(prompt=prompt, seed=seed, logprobs=3, max_tokens=60)["choices"]

    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(run, range(8)))
    assert together == [run(seed) for seed in range(8)]


@pytest.mark.parametrize(
    ("body", "text", "finish", "stop_reason"),
    [
        ({"stop": [" 5, 6"]}, " 4,", "stop", " 5, 6"),
        ({"stop": " 5, 6", "include_stop_str_in_output": True}, " 4, 5, 6", "stop", " 5, 6"),
        ({"stop": " 5, X"}, " 4, 5, 6🦩", "stop", None),
        ({"stop": " 5, X", "max_tokens": 6}, " 4, 5,", "length", None),
        ({"max_tokens": 10}, " 4, 5, 6\ufffd", "length", None),
        ({"max_tokens": 13, "ignore_eos": True}, " 4, 5, 6🦩", "length", None),
        (
            {"max_tokens": 13, "ignore_eos": True, "skip_special_tokens": False},
            " 4, 5, 6🦩</s>",
            "length",
            None,
        ),
    ],
)
def test_stops_and_characters(client, script, body, text, finish, stop_reason):
    script(" 4, 5, 6🦩")
    [whole] = client.complete(prompt="1, 2, 3,", **body)["choices"]
    assert (whole["text"], whole["finish_reason"], whole["stop_reason"]) == (
        text,
        finish,
        stop_reason,
    )
    chunks = client.chunks(PATH, prompt="1, 2, 3,", **body)
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == text
    assert chunks[-1]["choices"][0]["finish_reason"] == finish


def test_nulls_neutral_values_and_unknown_fields_pass(client):
    neutral = {"best_of": 1, "logit_bias": {}, "suffix": "", "user": "me", "something_new": 1}
    reply = client.complete(prompt="a", max_tokens=None, top_p=None, ignore_eos=True, **neutral)
    assert reply["usage"]["completion_tokens"] == 16


def test_max_tokens_is_clamped_to_the_room_left(client):
    reply = client.complete(prompt=random_tokens(500), max_tokens=100, ignore_eos=True)
    assert (reply["usage"]["total_tokens"], reply["choices"][0]["finish_reason"]) == (512, "length")


def test_the_sdk_reads_our_replies(client):
    assert [model.id for model in client.openai.models.list()] == ["tiny", "alias"]
    arguments = {"model": "alias", "prompt": "a", "temperature": 0, "logprobs": 1}
    whole = client.openai.completions.create(**arguments)
    stream = client.openai.completions.create(**arguments, stream=True)
    assert "".join(chunk.choices[0].text for chunk in stream) == whole.choices[0].text
