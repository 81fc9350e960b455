"""vLLM's extra request fields."""

import pytest

from corelm.configs.errors import StartError
from tests.checkpoints import eager, random_tokens
from tests.servers import threaded_server, user

GREEDY = {"prompt": [5, 6, 7], "temperature": 0, "max_tokens": 8, "return_token_ids": True}
EOS = 257


def run(client, **body):
    return client.complete(**GREEDY | body)["choices"][0]


@pytest.mark.parametrize(
    "tiny_value", [{"temperature": 1e-4}, {"temperature": 1e-40}, {"temperature": 1, "top_p": 1e-9}]
)
def test_tiny_values_act_as_greedy(client, tiny_value):
    assert run(client, **tiny_value) == run(client)


def test_logit_bias(client):
    assert run(client, logit_bias={"40": 100})["token_ids"] == [40] * 8
    first = run(client, logprobs=2, return_tokens_as_token_ids=True)["logprobs"]["top_logprobs"][0]
    best, second = (int(name.removeprefix("token_id:")) for name in first)
    assert run(client, logit_bias={best: -100})["token_ids"][0] == second


def test_min_tokens_holds_back_every_kind_of_stop(client):
    assert run(client, logit_bias={EOS: 100}, min_tokens=3)["token_ids"].index(EOS) == 3
    stopped = run(client, logit_bias={40: 100}, stop_token_ids=[40], min_tokens=2)
    assert (stopped["token_ids"].index(40), stopped["stop_reason"]) == (2, 40)
    assert run(client, logit_bias={40: 100}, stop="I", min_tokens=2)["text"] == "II"


def test_stop_token_ids_outlast_ignore_eos(client):
    body = {"logit_bias": {40: 100}, "stop_token_ids": [40], "ignore_eos": True}
    assert (run(client, **body)["text"], run(client, **body)["finish_reason"]) == ("", "stop")
    assert run(client, **body, include_stop_str_in_output=True)["text"] == "I"


def test_allowed_token_ids(client):
    tokens = run(client, allowed_token_ids=[9, 299], temperature=2, seed=0, max_tokens=60)
    assert set(tokens["token_ids"]) <= {9, 299} and len(tokens["token_ids"]) == 60


def test_bad_words(client):
    text = run(client, logit_bias={40: 100}, bad_words=["III"])["text"]
    assert text.startswith("II") and "III" not in text


def test_truncation_keeps_the_end(client):
    long = random_tokens(900)
    assert run(client, prompt=long, truncate_prompt_tokens=5)["prompt_token_ids"] == long[-5:]
    assert run(client, prompt=long, truncate_prompt_tokens=-1)["prompt_token_ids"] == long[-504:]


def test_prompt_logprobs(client):
    echoed = run(client, echo=True, logprobs=0)["logprobs"]["token_logprobs"]
    nothing, *rows = run(client, prompt_logprobs=1)["prompt_logprobs"]
    assert nothing is None and [rows[0]["6"]["logprob"], rows[1]["7"]["logprob"]] == echoed[1:3]
    assert all(min(entry["rank"] for entry in row.values()) == 1 for row in rows)
    chat = client.chat(prompt_logprobs=0, return_token_ids=True, max_tokens=2)
    assert len(chat["prompt_logprobs"]) == len(chat["prompt_token_ids"]) == 21
    client.refusal("/v1/completions", prompt="a", prompt_logprobs=1, stream=True)


def test_streamed_token_ids(client):
    body = {"messages": user("Hi"), "seed": 1, "max_tokens": 9, "return_token_ids": True}
    chunks, whole = client.chunks("/v1/chat/completions", **body), client.chat(**body)
    assert [t for c in chunks for t in c["choices"][0]["token_ids"]] == whole["choices"][0][
        "token_ids"
    ]
    assert chunks[0]["prompt_token_ids"] == whole["prompt_token_ids"]


def test_no_hit_across_cache_salts(client):
    def cached(salt):
        usage = client.complete(prompt=random_tokens(70, seed=99), cache_salt=salt)["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert [*map(cached, ["a", "b", None, "a", None])] == [0, 0, 0, 64, 64]


@pytest.mark.parametrize(
    ("param", "value"),
    [
        ("min_tokens", 17),
        ("allowed_token_ids", []),
        ("allowed_token_ids", [-1]),
        ("bad_words", [""]),
        ("logit_bias", {"1": 101}),
        ("truncate_prompt_tokens", 0),
        ("prompt_logprobs", 21),
        ("priority", 1),
    ],
)
def test_refusals(client, param, value):
    assert client.refusal("/v1/completions", prompt="a", **{param: value})["param"] == param


def test_generation_config_flags(tiny, requests):
    overrides = {"max_new_tokens": 3, "top_k": 4}
    with threaded_server(tiny, override_generation_config=overrides, max_logprobs=-1) as client:
        reply = client.complete(prompt="a", max_tokens=9, ignore_eos=True, logprobs=50)
    assert (reply["usage"]["completion_tokens"], requests[0].params.top_k) == (3, 4)


def test_the_habits_of_other_servers(client, requests):
    for limit in ({"max_tokens": -1}, {"n_predict": -1}):
        for reply in (
            client.chat(ignore_eos=True, **limit),
            client.complete(prompt="a", ignore_eos=True, **limit),
        ):
            assert reply["usage"]["total_tokens"] == 512
    client.complete(prompt="a", n_predict=3, max_tokens=None, repeat_penalty=1.5)
    assert (requests[-1].params.max_tokens, requests[-1].params.repetition_penalty) == (3, 1.5)
    refusal = client.refusal("/v1/completions", prompt="a", json_schema={"type": "null"})
    assert "structured_outputs" in refusal["message"]
    assert "ends in /v1" in client.refusal("/api/chat", 404)["message"]


def test_a_bad_default_is_blamed_on_its_flag(tiny):
    with pytest.raises(StartError, match=r"^--override-generation-config: .*top_p"):
        eager(tiny, override_generation_config={"top_p": 7})
