"""Embeddings and reranking, from checkpoints laid out as sentence-transformers saves them."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

from corelm import PoolingParams, RequestError, StartError
from tests.checkpoints import eager, edit_json, random_tokens, write_tiny
from tests.servers import threaded_server

TEXTS = ["A short one.", "Ünïcode, and more of it. " * 6, "x"]
PAIR_TEMPLATE = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}Answer:"
NO, YES = 7, 9


def add_modules(folder, **modules):
    listed = [{"path": "", "type": "sentence_transformers.models.Transformer"}]
    for number, (kind, config) in enumerate(modules.items(), 1):
        listed.append({"path": f"{number}_{kind}", "type": f"sentence_transformers.models.{kind}"})
        if config:
            (folder / listed[-1]["path"]).mkdir(exist_ok=True)
            (folder / listed[-1]["path"] / "config.json").write_text(json.dumps(config))
    (folder / "modules.json").write_text(json.dumps(listed))
    return folder


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    """Its tensors lack `model.`, it has no head, and its tokenizer ends each text with </s>."""
    folder = write_tiny(tmp_path_factory.mktemp("embedder"), dtype=torch.float32)
    AutoModel.from_pretrained(folder).save_pretrained(folder)
    AutoTokenizer.from_pretrained(folder, add_eos_token=True, add_bos_token=True).save_pretrained(
        folder
    )
    (folder / "config_sentence_transformers.json").write_text('{"prompts": {"query": "Find: "}}')
    switches = {"pooling_mode_lasttoken": True, "pooling_mode_mean_tokens": False}
    return add_modules(folder, Pooling=switches, Normalize=None)


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    folder = write_tiny(tmp_path_factory.mktemp("reranker"), dtype=torch.float32)
    (folder / "chat_template.jinja").write_text(PAIR_TEMPLATE)
    return add_modules(folder, LogitScore={"true_token_id": YES, "false_token_id": NO})


@pytest.fixture(scope="module")
def embeds(embedder):
    with threaded_server(embedder, max_model_len=256) as client:
        yield client


@pytest.fixture(scope="module")
def reranks(reranker):
    with threaded_server(reranker, max_model_len=256) as client:
        yield client


@torch.inference_mode()
def hidden_states(folder, texts):
    model, tokenizer = AutoModel.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    return [model(torch.tensor([tokenizer.encode(t)])).last_hidden_state[0] for t in texts]


@torch.inference_mode()
def probabilities(folder, prompts, adds_special=False):
    model = AutoModelForCausalLM.from_pretrained(folder)
    ids = AutoTokenizer.from_pretrained(folder)(prompts, add_special_tokens=adds_special).input_ids
    logits = torch.stack([model(torch.tensor([own])).logits[0, -1] for own in ids])
    return pytest.approx(logits[:, [NO, YES]].softmax(dim=1)[:, 1].tolist(), abs=1e-4)


def vectors(client, **body):
    return torch.tensor([row["embedding"] for row in client.ok("/v1/embeddings", **body)["data"]])


def test_embeddings_are_the_last_hidden_state(embeds, embedder):
    last = torch.stack([states[-1] for states in hidden_states(embedder, TEXTS)])
    unit, actual = torch.nn.functional.normalize, vectors(embeds, input=TEXTS)
    torch.testing.assert_close(actual, unit(last), atol=1e-5, rtol=0)
    torch.testing.assert_close(vectors(embeds, input=TEXTS, dimensions=5), unit(actual[:, :5]))
    reply = embeds.openai.embeddings.create(model="tiny", input=TEXTS)  # it asks for base64
    assert [row.embedding for row in reply.data] == actual.tolist()
    ids = AutoTokenizer.from_pretrained(embedder)(TEXTS).input_ids
    assert reply.usage.prompt_tokens == sum(map(len, ids)) and ids[2][-1] == 257
    assert vectors(embeds, input=ids).equal(actual) and vectors(embeds, input=ids[1]).equal(
        actual[1:2]
    )
    assert vectors(embeds, input="x", prompt_name="query").equal(vectors(embeds, input="Find: x"))


def test_an_embedding_model_scores_by_cosine(embeds):
    [query], own = vectors(embeds, input="Find: x"), vectors(embeds, input=TEXTS)
    scores = [row["score"] for row in embeds.ok("/score", text_1="x", text_2=TEXTS)["data"]]
    assert scores == pytest.approx((own @ query).tolist(), abs=1e-6)


def test_a_long_input_is_refused_unless_it_may_be_truncated(embeds):
    text = "abcdefghij" * 30
    for long in (text, text * 1000, [5] * 257):
        assert "truncate_prompt_tokens" in embeds.refusal("/v1/embeddings", input=long)["message"]
    for tokens, side, kept in (
        (-1, "right", text[:254]),
        (7, "right", "abcde"),
        (7, "left", "fghij"),
    ):
        cut = vectors(
            embeds, input=text * 1000, truncate_prompt_tokens=tokens, truncation_side=side
        )
        assert cut.equal(vectors(embeds, input=kept))


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ({"input": []}, "input"),
        ({"input": ["a", ""]}, "input"),
        ({"input": [300]}, "input"),
        ({"input": "a", "dimensions": 49}, "dimensions"),
        ({"input": "a", "prompt_name": "passage"}, "prompt_name"),
        ({"input": [1], "prompt_name": "query"}, "prompt_name"),
        ({"input": "a", "truncate_prompt_tokens": 2}, "truncate_prompt_tokens"),
        ({"input": "a", "embed_dtype": "float16"}, "embed_dtype"),
    ],
)
def test_a_bad_request_names_its_field(embeds, body, named):
    assert embeds.refusal("/v1/embeddings", **body)["param"] == named


def test_a_model_refuses_what_it_is_not_made_for(embeds, reranks, client):
    assert "no head" in embeds.refusal("/v1/completions", prompt="a")["message"]
    assert "reranker" in reranks.refusal("/v1/embeddings", input="a")["message"]
    assert "--runner pooling" in client.refusal("/v1/embeddings", input="a")["message"]


@pytest.mark.parametrize("mode", ["mean", "lasttoken"])
def test_same_bits_in_any_batch_chunk_and_cache(embedder, tmp_path, mode):
    folder = add_modules(
        shutil.copytree(embedder, tmp_path / "copy"), Pooling={"pooling_mode": mode}
    )
    texts = [*TEXTS, TEXTS[1] + "and an end"]
    expected = [eager(folder).embed(texts[1])[0].outputs.embedding]
    small = eager(folder, max_num_batched_tokens=7, kv_cache_memory_bytes=230_000, threads=1)
    for _ in ("cold", "warm"):
        assert [result.outputs.embedding for result in small.embed(texts)[1:2]] == expected
    [states] = hidden_states(folder, texts[1:2])
    pooled = states.mean(dim=0) if mode == "mean" else states[-1]
    assert expected[0] == pytest.approx(pooled.tolist(), abs=1e-4)
    [short] = small.embed("x", pooling_params=PoolingParams(dimensions=1, use_activation=True))
    assert abs(*short.outputs.embedding) == 1


def test_reranking_is_the_chance_of_yes(reranks, reranker):
    expected = probabilities(reranker, [f"<query>Q<document>{text}Answer:" for text in TEXTS])
    scores = [row["score"] for row in reranks.ok("/v1/score", queries="Q", documents=TEXTS)["data"]]
    assert scores == expected
    best = sorted(range(3), key=lambda index: -scores[index])[:2]
    assert reranks.ok("/v2/rerank", query="Q", documents=TEXTS, top_n=2)["results"] == [
        {"index": i, "relevance_score": scores[i], "document": {"text": TEXTS[i]}} for i in best
    ]
    body = {"query": "Q", "documents": ["abcdefghij" * 40], "instruction": "I"}
    assert "truncate_prompt_tokens" in reranks.refusal("/rerank", **body)["message"]
    [cut] = reranks.ok("/rerank", **body, truncate_prompt_tokens=37)["results"]
    assert [cut["relevance_score"]] == probabilities(
        reranker, ["<system>I<query>Q<document>abcAnswer:"]
    )
    assert reranks.refusal("/score", queries=["a", "b"], documents=TEXTS)["param"] == "documents"


def test_generation_and_pooling_share_steps(reranks, slow_steps):
    prompt = random_tokens(70)
    calls = [
        lambda: reranks.complete(prompt=prompt, temperature=0, logprobs=1, max_tokens=8)["choices"],
        lambda: [reranks.ok("/score", queries="Q", documents=TEXTS)["data"] for _ in range(3)],
    ]
    with ThreadPoolExecutor() as pool:
        assert [*pool.map(lambda call: call(), calls)] == [call() for call in calls]


def test_vllms_settings_for_a_reranker_and_for_any_model(tiny):
    names = AutoTokenizer.from_pretrained(tiny).convert_ids_to_tokens([NO, YES])
    overrides = {"architectures": ["Qwen3ForSequenceClassification"]}
    overrides |= {"classifier_from_token": names, "is_original_qwen3_reranker": True}
    llm = eager(tiny, runner="pooling", hf_overrides=overrides, dtype="float32")
    model = shutil.copytree(tiny, tiny.with_name(f"{tiny.name}-float32"))
    edit_json(model / "config.json", dtype="float32")
    scores = [result.outputs.score for result in llm.score("Q: ", TEXTS)]
    assert scores == probabilities(model, [f"Q: {text}" for text in TEXTS], True)
    assert len(eager(tiny, runner="pooling").embed("a")[0].outputs.embedding) == 48
    with pytest.raises(RequestError, match='runner="pooling"'):
        eager(tiny).embed("a")


@pytest.mark.parametrize(
    ("modules", "named"),
    [
        ({"Pooling": {"pooling_mode_cls_token": True}}, "pooling by CLS"),
        ({"Pooling": {"pooling_mode": "mean"}, "Dense": {"bias": True}}, "module Dense"),
        ({"LogitScore": {"false_token_id": 1}}, "cannot read the sentence-transformers"),
    ],
)
def test_other_modules_are_refused_by_name(tiny_copy, modules, named):
    with pytest.raises(StartError, match=named):
        eager(add_modules(tiny_copy, **modules), runner="pooling")
    assert eager(tiny_copy).generate("Hi")


def test_the_files_may_limit_the_length_or_ask_for_code(embedder, tmp_path):
    folder = shutil.copytree(embedder, tmp_path / "copy")
    edit_json(folder / "tokenizer_config.json", model_max_length=9)
    [result] = eager(folder).embed("a" * 20, truncate_prompt_tokens=-1)
    assert len(result.prompt_token_ids) == 9
    edit_json(folder / "config.json", auto_map={"AutoModel": "own.Model"})
    with pytest.raises(StartError, match="own code"):
        eager(folder)


def test_a_family_that_scales_its_logits_embeds_unscaled(tmp_path):
    folder = write_tiny(tmp_path, "granite", torch.float32, logits_scaling=8)
    [result] = eager(folder, pooler_config={"normalize": False}).embed("abc")
    [states] = hidden_states(folder, ["abc"])
    assert result.outputs.embedding == pytest.approx(states[-1].tolist(), abs=1e-4)


def test_the_files_may_ask_for_a_template_or_for_logits(embedder, reranker, tmp_path):
    folder = shutil.copytree(embedder, tmp_path / "embedder")
    (folder / "sentence_bert_config.json").write_text('{"modality_config": {"message": {}}}')
    [result] = eager(folder).embed("abc", prompt_name="query")
    shown = AutoTokenizer.from_pretrained(folder).decode(result.prompt_token_ids)
    assert shown == "<s>[system]Find: </s>[user]abc</s>"
    folder = shutil.copytree(reranker, tmp_path / "reranker")
    (folder / "config_sentence_transformers.json").write_text('{"activation_fn": "nn.Identity"}')
    logit = torch.tensor(eager(folder).score("Q", "D")[0].outputs.score)
    assert [float(logit.sigmoid())] == probabilities(folder, ["<query>Q<document>DAnswer:"])
