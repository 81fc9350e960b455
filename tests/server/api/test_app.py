"""The small routes, and what guards them all."""

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.servers import metric, threaded_server, user


def test_tokenize_and_back(client):
    reply = client.ok("/tokenize", prompt="Hi", return_token_strs=True)
    assert (reply["count"], reply["max_model_len"], reply["token_strs"]) == (
        3,
        512,
        ["<s>", "H", "i"],
    )
    assert client.ok("/detokenize", tokens=reply["tokens"]) == {"prompt": "<s>Hi"}
    chat = client.chat(max_tokens=1, return_token_ids=True)
    assert client.ok("/tokenize", messages=user("Hi"))["tokens"] == chat["prompt_token_ids"]
    assert client.get("/tokenizer_info").json()["eos_token"] == "</s>"
    assert client.get("/version").json()["version"]
    client.refusal("/tokenize")
    client.refusal("/detokenize", tokens=[-1])


def test_metrics(tiny):
    with threaded_server(tiny) as client:
        for _ in range(2):
            client.complete(prompt=[1] * 40, max_tokens=5, ignore_eos=True)
        families = text_string_to_metric_families(client.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples]
    labels = {"model_name": "tiny", "engine": "0"}
    values = {
        s.name: s.value
        for s in samples
        if s.labels in (labels, labels | {"finished_reason": "length"})
    }
    expected = {
        "prompt_tokens_total": 80,
        "generation_tokens_total": 10,
        "prefix_cache_queries_total": 80,
        "prefix_cache_hits_total": 32,
        "request_success_total": 2,
        "num_preemptions_total": 0,
        "num_requests_running": 0,
        "kv_cache_usage_perc": 0,
        "time_to_first_token_seconds_count": 2,
        "inter_token_latency_seconds_count": 8,
        "request_generation_tokens_sum": 10,
    }
    assert {name: values[f"vllm:{name}"] for name in expected} == expected
    assert (
        0
        < values["vllm:request_decode_time_seconds_sum"]
        < values["vllm:e2e_request_latency_seconds_sum"]
    )


def test_the_longest_output_is_observed_once_for_each_prompt(client):
    def count_and_sum():
        name = "request_max_num_generation_tokens"
        return metric(client, f"{name}_count"), metric(client, f"{name}_sum")

    count, total = count_and_sum()
    body = {"allowed_token_ids": [64, 65, 66], "stop_token_ids": [64], "return_token_ids": True}
    choices = client.complete(prompt=["a", "b"], n=4, seed=1, **body)["choices"]
    lengths = [len(choice["token_ids"]) for choice in choices]
    assert len(set(lengths[:4])) > 1
    assert count_and_sum() == (count + 2, total + max(lengths[:4]) + max(lengths[4:]))


@pytest.fixture(scope="module")
def guarded(tiny):
    api = {
        "api_key": ["k123", "other"],
        "allowed_origins": ["http://app.example"],
        "enable_request_id_headers": True,
        "root_path": "/llm",
    }
    with threaded_server(tiny, api) as client:
        yield client


def test_the_key_guards_every_route(guarded):
    right = {"authorization": "Bearer k123"}
    paths = guarded.get("/openapi.json", headers=right).json()["paths"]
    for path, methods in paths.items():
        for key in (b"", b"Bearer k12", "Bearer kéy".encode(), b"k123"):
            status = guarded.request(
                next(iter(methods)), path, headers={"authorization": key}
            ).status_code
            assert status == (200 if path in ("/health", "/metrics") else 401)
    assert (
        guarded.get("/").status_code == guarded.get("/v1/models", headers=right).status_code == 200
    )


def test_a_root_path_may_be_stripped_or_not(guarded):
    right = {"authorization": "Bearer k123"}
    for prefix in ("", "/llm"):
        assert guarded.get(f"{prefix}/health").status_code == 200
        assert guarded.get(f"{prefix}/v1/models").status_code == 401
        assert guarded.get(f"{prefix}/v1/models", headers=right).status_code == 200
        assert guarded.get(f"{prefix}/a/future/route").status_code == 401


def test_cors_and_request_ids(guarded, client):
    asking = {"origin": "http://app.example", "access-control-request-method": "POST"}
    allowed = guarded.options("/v1/completions", headers=asking).headers
    assert allowed["access-control-allow-origin"] == "http://app.example"
    for server, origin in ((guarded, "http://other.example"), (client, "http://app.example")):
        refused = server.options("/v1/completions", headers=asking | {"origin": origin})
        assert "access-control-allow-origin" not in refused.headers
    headers = {"authorization": "Bearer other", "x-request-id": "abc"}
    response = guarded.post("/v1/completions", json={"prompt": "a"}, headers=headers)
    assert (response.json()["id"], response.headers["x-request-id"]) == ("cmpl-abc", "abc")


def test_each_key_has_its_own_prefixes(guarded):
    def cached(key, **salt):
        body = {"prompt": "a secret " * 10, "max_tokens": 1} | salt
        usage = guarded.post("/v1/completions", json=body, headers=key).json()["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    first, second = {"authorization": "Bearer k123"}, {"authorization": "Bearer other"}
    assert [cached(first), cached(second), cached(second, cache_salt="s")] == [0, 0, 0]
    assert [cached({"x-api-key": "k123"}), cached(second)] == [64, 64]


@pytest.mark.parametrize(
    ("origin", "kind", "status"),
    [
        ("http://rebound.example:8000", "application/json", 403),
        ("https://localhost.evil.example.", "application/json", 403),
        ("http://127.0.0.1.xn--p1ai", "application/json", 403),
        ("null", "application/json", 403),
        ("http://203.0.113.9", "text/plain", 403),
        ("http://localhost:3000", "application/x-www-form-urlencoded", 403),
        ("http://127.0.0.1:8000", "application/json", 200),
        ("http://[::ffff:127.0.0.1]:8000", "application/json; charset=utf-8", 200),
        ("http://localhost:5173", "application/json", 200),
        ("http://laptop.local:8000", "application/json", 200),
        ("app://editor.example", "application/json", 200),
        (None, "application/x-www-form-urlencoded", 200),
        (None, None, 200),
    ],
)
def test_without_a_key_other_sites_are_refused(client, origin, kind, status):
    host = origin.partition("://")[2] if origin else "any.example"
    headers = {"host": host, "origin": origin, "content-type": kind}
    headers = {name: value for name, value in headers.items() if value}
    response = client.post("/tokenize", content='{"prompt": "a"}', headers=headers)
    assert response.status_code == status
    assert ("--allowed-origins" in response.text) == (status == 403)


def test_an_allowed_origin_needs_no_key(tiny):
    with threaded_server(tiny, {"allowed_origins": ["http://app.example"]}) as client:
        for origin, status in (("http://app.example", 200), ("http://other.example", 403)):
            assert client.get("/v1/models", headers={"origin": origin}).status_code == status
