"""One server for a chat model, embedders and a reranker."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from prometheus_client.parser import text_string_to_metric_families

from corelm import LLM, StartError
from corelm.configs.pooling_models import pooling_models
from corelm.server.cli import run_batch
from corelm.server.cli.flags import engine_config, parse_flags
from corelm.server.cli.serve import serve_parser
from corelm.server.engine.pooling import encoder_engine
from corelm.server.engine.pooling.prompts import PromptFitter, Truncation
from tests.checkpoints import eager
from tests.encoders import TEXTS, scores, vectors, write_cross_encoder, write_encoder
from tests.servers import metric, open_request, threaded_server, user, wait_until


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    return write_encoder(tmp_path_factory.mktemp("embedder"))


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    return write_cross_encoder(tmp_path_factory.mktemp("reranker"))


@pytest.fixture(scope="module")
def together(tiny, embedder, reranker):
    folders = {"embed": embedder, "rerank": reranker, "decoder": tiny}
    models = [{"model": str(path), "served_model_name": name} for name, path in folders.items()]
    with threaded_server(
        tiny, pooling_model=models, max_model_len=512, quantization="int8"
    ) as client:
        yield client


def embeddings(client, texts, **body):
    data = client.ok("/v1/embeddings", input=texts, **body)["data"]
    return torch.tensor([item["embedding"] for item in data])


def test_the_model_field_chooses(together, tiny, embedder, reranker):
    """Each has the bits that it has alone, whatever the chat model's flags."""
    cards = together.get("/v1/models").json()["data"]
    assert [card["id"] for card in cards] == ["tiny", "alias", "embed", "rerank", "decoder"]
    assert together.get("/v1/models/rerank").json()["root"] == str(reranker)
    assert torch.equal(embeddings(together, TEXTS, model="embed"), vectors(LLM(embedder), TEXTS))
    alone = vectors(eager(tiny, runner="pooling"), TEXTS)
    assert torch.equal(embeddings(together, TEXTS, model="decoder"), alone)
    reply = together.ok("/score", queries="Why?", documents=TEXTS)
    found = torch.tensor([item["score"] for item in reply["data"]])
    assert reply["model"] == "rerank" and torch.equal(found, scores(LLM(reranker), "Why?", TEXTS))
    assert together.ok("/v1/embeddings", input="a")["model"] == "embed"
    counts = [together.ok("/tokenize", prompt="a", model=m)["count"] for m in ("tiny", "embed")]
    assert counts == [2, 3] and together.chat(max_tokens=1)["model"] == "tiny"


def test_a_model_that_cannot_do_the_job_names_one_that_can(together):
    for path, model, body, able in (
        ("/v1/embeddings", "tiny", {"input": "a"}, "'embed' or 'decoder'"),
        ("/v1/embeddings", "rerank", {"input": "a"}, "'embed' or 'decoder'"),
        ("/rerank", "alias", {"query": "a", "documents": ["b"]}, "'rerank' or"),
        ("/v1/chat/completions", "embed", {"messages": user("Hi")}, "'tiny'"),
        ("/v1/completions", "decoder", {"prompt": "a"}, "'tiny'"),
    ):
        assert f"use {able}" in together.refusal(path, model=model, **body)["message"]
    assert "'embed'" in together.refusal("/v1/embeddings", 404, model="x", input="a")["message"]


@pytest.mark.parametrize("model", ["rerank", "embed", "decoder"])
def test_documents_are_cut_to_their_limit(together, model):
    def results(documents, **body):
        reply = together.ok("/rerank", model=model, query="Why?", documents=documents, **body)
        return [(result["index"], result["relevance_score"]) for result in reply["results"]]

    assert results(["abcdefgh" * 200, "xy"], max_tokens_per_doc=3) == results(["abc", "xy"])
    assert results(["abcdefgh"], max_tokens_per_doc=3, truncation_side="left") == results(["fgh"])


def test_indexing_holds_up_neither_a_chat_nor_a_query(together, monkeypatch):
    step = encoder_engine.EncoderEngine.step
    monkeypatch.setattr(
        encoder_engine.EncoderEngine, "step", lambda own: time.sleep(0.01) or step(own)
    )
    with ThreadPoolExecutor() as pool:
        index = pool.submit(embeddings, together, [TEXTS[1]] * 400)
        wait_until(lambda: metric(together, "num_requests_waiting"))
        together.chat(max_tokens=20)
        query = embeddings(together, [TEXTS[1]])
        assert metric(together, "num_requests_waiting") > 0
        monkeypatch.undo()
        assert torch.equal(index.result(), query.expand(400, -1))


def test_a_long_reply_does_not_hold_up_embeddings(together, slow_steps):
    with open_request(together):
        wait_until(lambda: metric(together, "num_requests_running"))
        embeddings(together, TEXTS)
        assert metric(together, "num_requests_running") == 1


def test_metrics_name_each_model(together):
    embeddings(together, ["abc"])
    families = [*text_string_to_metric_families(together.get("/metrics").text)]
    assert len({family.name for family in families}) == len(families)
    [tokens] = [family for family in families if family.name == "vllm:prompt_tokens"]
    counts = {sample.labels["model_name"]: sample.value for sample in tokens.samples}
    assert counts.keys() == {"tiny", "embed", "rerank", "decoder"} and counts["embed"] >= 5


def test_an_encoder_serves_alone(embedder):
    with threaded_server(embedder) as client:
        assert embeddings(client, TEXTS).shape == (3, 54)
        assert "input 1" in client.refusal("/v1/embeddings", input=["a", "b" * 700])["message"]
        refusal = client.refusal("/v1/chat/completions", messages=user("Hi"))
        assert "cannot generate" in refusal["message"]
        for path in ("/", "/health", "/metrics", "/v1/models", "/tokenizer_info"):
            assert client.get(path).status_code == 200, path


def test_run_batch_takes_encoders(embedder, reranker, tmp_path):
    bodies = {"/v1/embeddings": {"input": "a"}, "/rerank": {"query": "a", "documents": ["b"]}}
    lines = (json.dumps({"custom_id": url, "url": url, "body": b}) for url, b in bodies.items())
    (source := tmp_path / "in.jsonl").write_text("\n".join(lines))
    words = [str(embedder), "-i", str(source), "-o", str(target := tmp_path / "out.jsonl")]
    run_batch.main([*words, "--pooling-model", str(reranker)])
    models = {json.loads(line)["response"]["body"]["model"] for line in target.open()}
    assert models == {str(embedder), str(reranker)}
    with pytest.raises(StartError, match="another model"):
        run_batch.main(words)


@pytest.mark.parametrize(
    "text",
    [
        "pooling-model: [a, {model: b, Max-Model-Len: 9}]",
        'pooling_model:\r\n  - a\r\n  - \'{"model": "b", "max_model_len": 9}\'\r\n',
    ],
)
def test_a_config_file_may_list_them(tmp_path, text):
    (path := tmp_path / "flags.yaml").write_text(text)
    settings = engine_config(parse_flags(serve_parser(), ["chat", "--config", str(path)]))
    found = [(own.model, own.max_model_len) for own in pooling_models(settings)]
    assert found == [("a", None), ("b", 9)]


@pytest.mark.parametrize(
    ("given", "named"),
    [
        (["a", "a"], "two models are named a"),
        ("{model: a}", "not valid JSON"),
        ({"model": "a", "port": 1}, "no key port"),
        ({"model": "a", "max_model_len": "long"}, "max_model_len cannot be"),
        ({"dtype": "float32"}, "needs the key model"),
        ("/no/such/folder", "--pooling-model /no/such/folder"),
    ],
)
def test_a_mistake_in_the_flag_is_named(tiny, given, named):
    with pytest.raises(StartError, match=named):
        LLM(tiny, pooling_model=given)


@pytest.mark.parametrize("model", ["rerank", "embed", "decoder"])
def test_a_long_document_is_named_by_its_own_index(together, model):
    body = {"model": model, "query": "Why?", "documents": ["a", "b" * 50000, "c"]}
    assert together.refusal("/rerank", **body)["message"].startswith("input 1:")


def test_what_is_cut_off_a_document_is_not_paired_with_the_query(together):
    """The tokenizer would keep it in pieces, and copy the query for each."""
    tokenizer = together.worker.engine.members[2].validator.tokenizer
    fitter = PromptFitter(tokenizer, 600, Truncation(-1, per_document=1))
    assert len(fitter.typed_pair(fitter.encoding("Why?"), "b" * 1000).overflowing) <= 2


def test_token_ids_keep_their_special_tokens_when_cut(together):
    ids = together.ok("/tokenize", model="embed", prompt="abcdefgh")["tokens"]
    for side, kept in (("right", "abc"), ("left", "fgh")):
        found = embeddings(together, ids, truncate_prompt_tokens=5, truncation_side=side)
        assert torch.equal(found, embeddings(together, kept))


def test_another_tokenizers_ids_are_refused(together):
    ids = together.ok("/tokenize", model="embed", prompt="abc")["tokens"]
    message = together.refusal("/v1/embeddings", input=[ids, ids[1:-1]])["message"]
    assert message.startswith("input 1:") and "check_embedding_ctx_length" in message
    bare = embeddings(together, ids[1:-1], add_special_tokens=False)
    assert torch.equal(bare, embeddings(together, "abc", add_special_tokens=False))


def test_a_chat_model_in_second_place_and_an_idle_template_are_explained(reranker, tiny):
    with threaded_server(reranker, chat={"chat_template": "x"}, pooling_model=str(tiny)) as client:
        refusal = client.refusal("/v1/chat/completions", model=str(tiny), messages=user("Hi"))
        assert "only the first model generates" in refusal["message"]
        refusal = client.refusal("/rerank", query="a", documents=["b"])
        assert "--chat-template" in refusal["message"]
