"""Encoders against transformers, from the text to the vector or the score."""

import json

import pytest
import torch
from torch.nn.functional import cosine_similarity, gelu, layer_norm, normalize
from torch.testing import assert_close
from transformers import AutoModelForMaskedLM, AutoModelForTokenClassification

from corelm import LLM, PoolingParams, RequestError, StartError
from corelm.ops.encoding import Activation, BidirectionalAttention, LayerNorm
from corelm.server.cli import check
from tests.checkpoints import edit_json, edit_weights
from tests.encoders import (
    OWN_SIZES,
    TEXTS,
    add_modules,
    hidden_states,
    logits,
    scores,
    vectors,
    write_cross_encoder,
    write_encoder,
)

POOLS = {"cls": lambda x: x[0], "mean": lambda x: x.mean(0), "lasttoken": lambda x: x[-1]}
EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
PROSE = ["Paris is the capital of France.", "Ünïcode 你好 [SEP] loops\n\tend early. " * 15, "x"]


def exact(folder, **settings):
    return LLM(folder, dtype="float32", **settings)


def pooled(folder, texts=TEXTS, mode="mean", dtype=torch.float32):
    return torch.stack([*map(POOLS[mode], hidden_states(folder, texts, dtype))])


def assert_near(actual, expected):
    assert_close(actual, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("model_type", OWN_SIZES)
def test_a_family_embeds_as_transformers_does(tmp_path, model_type, caplog):
    folder = write_encoder(tmp_path, model_type, dtype=torch.bfloat16)
    for mode in POOLS:
        add_modules(folder, ("Pooling", {"pooling_mode": mode}))
        assert_near(vectors(exact(folder), TEXTS), expected := pooled(folder, mode=mode))
    theirs = pooled(folder, mode=mode, dtype=torch.bfloat16)
    assert (vectors(LLM(folder), TEXTS) - expected).norm() <= (theirs - expected).norm()
    int8 = vectors(LLM(folder, quantization="int8"), TEXTS)
    assert 0.99 < cosine_similarity(int8, expected).min() < 0.999999
    assert "WRONG" not in caplog.text


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("bert", {"hidden_act": "relu"}),
        ("xlm-roberta", {}),
        ("mpnet", {}),
        ("modernbert", {"classifier_activation": "silu"}),
        (
            "modernbert",
            dict.fromkeys(("norm_bias", "attention_bias", "mlp_bias", "classifier_bias"), True)
            | {"classifier_pooling": "mean"},
        ),
    ],
)
def test_a_cross_encoder_scores_as_transformers_does(tmp_path, model_type, options):
    llm = exact(folder := write_cross_encoder(tmp_path, model_type, **options))
    expected, raw = logits(folder, "Why?", [*TEXTS, ""]), PoolingParams(use_activation=False)
    assert_near(scores(llm, "Why?", [*TEXTS, ""]), expected.sigmoid())
    assert_near(scores(llm, "Why?", [*TEXTS, ""], pooling_params=raw), expected)


def test_trained_models_agree_with_transformers():
    expected = normalize(pooled(EMBEDDER, PROSE))
    assert_near(vectors(exact(EMBEDDER), PROSE), expected)
    assert cosine_similarity(vectors(LLM(EMBEDDER), PROSE), expected).min() > 0.9999
    assert (
        cosine_similarity(vectors(LLM(EMBEDDER, quantization="int8"), PROSE), expected).min()
        > 0.999
    )
    query = "What is France's capital?"  # its config asks for logits
    assert_near(scores(exact(RERANKER), query, PROSE), logits(RERANKER, query, PROSE))


def test_float32_weights_are_rounded_to_int8_only_once(tmp_path):
    def scales(dtype):
        llm = LLM(folder, dtype=dtype, quantization="int8")
        return llm._engine.model.layers[0].up_proj.weight.operands[2]

    folder = write_encoder(tmp_path)
    assert torch.equal(scales("bfloat16"), scales("float32"))


@pytest.mark.parametrize("model_type", ["mpnet", "modernbert", "gemma3_text"])
@pytest.mark.parametrize("quantization", [None, "int8"])
def test_a_vector_has_the_same_bits_in_any_batch(tmp_path, model_type, quantization):
    folder, texts = write_encoder(tmp_path, model_type), [TEXTS[1][:n] for n in range(1, 180, 7)]
    together = vectors(llm := LLM(folder, quantization=quantization, threads=3), texts)
    assert llm._engine._replay  # and most texts are too long for the other's
    alone = LLM(folder, quantization=quantization, threads=1, max_num_batched_tokens=20)
    assert torch.equal(vectors(alone, texts[::-1]).flip(0), together)


def test_modules_follow_the_pooling(tmp_path):
    folder = write_encoder(tmp_path, "gemma3_text")
    first, bias, second = torch.randn(33, 54) / 7, torch.randn(33), torch.randn(21, 33)
    identity = {"activation_function": "torch.nn.modules.linear.Identity", "bias": False}
    add_modules(
        folder,
        ("Pooling", {"pooling_mode_mean_tokens": True}),
        ("Dense", {"out_features": 33}, {"linear.weight": first, "linear.bias": bias}),
        ("Dense", {"out_features": 21} | identity, {"linear.weight": second}),
        ("Normalize", {}),
    )
    prompts = {
        "prompts": {"query": "Find: ", "document": "Text: "},
        "default_prompt_name": "document",
    }
    (folder / "config_sentence_transformers.json").write_text(json.dumps(prompts))
    for name, prompt in ((None, "Text: "), ("query", "Find: ")):
        hidden = pooled(folder, [prompt + text for text in TEXTS])
        expected = normalize((hidden @ first.T + bias).tanh() @ second.T)
        assert_near(vectors(exact(folder), TEXTS, prompt_name=name), expected)


def test_modules_may_make_a_cross_encoder(tmp_path):
    folder, first, second = (
        write_encoder(tmp_path, "modernbert"),
        torch.randn(54, 54),
        torch.randn(1, 54),
    )
    norm, plain = {"norm.weight": torch.randn(54), "norm.bias": torch.randn(54)}, {"bias": False}
    last = {"out_features": 1, "activation_function": "Identity", "module_output_name": "scores"}
    add_modules(
        folder,
        ("Pooling", {"pooling_mode": "cls"}),
        (
            "Dense",
            plain | {"out_features": 54, "activation_function": "GELU"},
            {"linear.weight": first},
        ),
        ("LayerNorm", {"dimension": 54}, norm),
        ("Dense", plain | last, {"linear.weight": second}),
    )
    hidden = gelu(pooled(folder, [f"Why?</s>{text}" for text in TEXTS], "cls") @ first.T)
    expected = (layer_norm(hidden, [54], *norm.values()) @ second.T).sigmoid()
    assert_near(scores(exact(folder), "Why?", TEXTS), expected[:, 0])


def test_old_layouts_load(tmp_path):
    """With a head for masks, the norms' first names, a table of positions, and lower case."""
    folder = write_encoder(tmp_path, kind=AutoModelForMaskedLM)
    expected = normalize(pooled(folder, ["abc"]))

    def make_old(weights):
        for name in [name for name in weights if "LayerNorm" in name]:
            weights[name.replace("weight", "gamma").replace("bias", "beta")] = weights.pop(name)
        weights["bert.embeddings.position_ids"] = torch.arange(600)[None]

    edit_weights(folder, make_old)
    (folder / "sentence_roberta_config.json").write_text('{"do_lower_case": true}')
    assert_near(vectors(exact(folder), ["ABC"]), expected)


def test_long_inputs_are_refused_by_index_or_cut(tmp_path):
    folder = write_cross_encoder(tmp_path)
    edit_json(folder / "config.json", sentence_transformers={"activation_fn": "torch.nn.Identity"})
    edit_json(folder / "tokenizer_config.json", model_max_length=40)
    llm, fitted = exact(folder), logits(folder, "Why?", TEXTS, truncation="only_second")
    with pytest.raises(RequestError, match=r"input 1: .* 40 tokens"):
        llm.score("Why?", TEXTS)
    assert_near(scores(llm, "Why?", TEXTS, truncate_prompt_tokens=-1), fitted)
    assert_near(scores(llm, "Why?", TEXTS, max_tokens_per_doc=4000), fitted)
    short = logits(folder, "Why?", TEXTS, truncation="only_second", max_length=7 + 5)
    assert_near(scores(llm, "Why?", TEXTS, max_tokens_per_doc=5), short)
    with pytest.raises(RequestError, match="shorten the query"):
        llm.score("Why?" * 10, TEXTS, max_tokens_per_doc=5)
    with pytest.raises(RequestError, match="shorten the query"):
        llm.score("Why?" * 10, TEXTS)
    assert_near(
        scores(exact(folder, max_model_len=600), "Why?", TEXTS), logits(folder, "Why?", TEXTS)
    )


def test_the_longest_text_reaches_the_last_position(tmp_path):
    llm = exact(folder := write_encoder(tmp_path, "roberta"))
    text = "a" * (600 - 258 - 1 - 2)
    assert_near(vectors(llm, [text]), normalize(pooled(folder, [text])))
    with pytest.raises(RequestError, match="input 0"):
        llm.embed(text + "a")


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"position_embedding_type": "relative_key"}, "relative_key"),
        ({"is_decoder": True}, "is_decoder"),
        ({"hidden_act": "mish"}, "mish"),
        ({"auto_map": {"AutoModel": "own.Model"}}, "own code"),
        ({"architectures": ["BertForSequenceClassification"]}, "one label"),
        ({"num_hidden_layers": 0}, "num_hidden_layers"),
    ],
)
def test_what_is_not_implemented_is_refused_before_the_weights(tmp_path, changes, named):
    edit_json(write_encoder(tmp_path) / "config.json", **changes)
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(StartError, match=named):
        LLM(tmp_path)


def test_other_heads_modules_and_commands_are_refused(tmp_path):
    with pytest.raises(StartError, match="ForTokenClassification"):
        LLM(write_encoder(tmp_path, kind=AutoModelForTokenClassification))
    folder = write_encoder(tmp_path)
    with pytest.raises(StartError, match="is an encoder"):
        check.main([str(folder)])
    with pytest.raises(RequestError, match="cannot generate"):
        LLM(folder).chat([{"role": "user", "content": "Hi"}])
    with pytest.raises(StartError, match="Dense must follow Pooling"):
        LLM(add_modules(folder, ("Dense", {"out_features": 8})))
    with pytest.raises(StartError, match="pooling by max"):
        LLM(add_modules(folder, ("Pooling", {"pooling_mode": "max"})))


@pytest.mark.parametrize("op", [Activation, BidirectionalAttention, LayerNorm])
def test_a_wrong_kernel_is_caught_at_the_start(tmp_path, monkeypatch, caplog, op):
    right = op.forward_cpu
    monkeypatch.setattr(op, "forward_cpu", lambda *args: right(*args).roll(1, 0))
    folder = write_encoder(tmp_path, "mpnet")
    assert_near(vectors(exact(folder), TEXTS), normalize(pooled(folder)))
    assert f"WRONG KERNEL: {op.name}" in caplog.text


def test_damaged_weights_give_an_error(tmp_path):
    folder = write_encoder(tmp_path)
    table = "embeddings.word_embeddings.weight"
    edit_weights(folder, lambda weights: weights[table][299].fill_(torch.nan))
    llm = LLM(folder)
    with pytest.raises(RequestError, match="not finite"):
        llm.embed([[1, 2], [1, 299]])
    assert vectors(llm, [[1, 2]]).isfinite().all()


POOLER_OUTPUT = {"text": {"method": "forward", "method_output_name": "pooler_output"}}


@pytest.mark.parametrize(
    ("file", "changes", "named"),
    [
        ("sentence_bert_config.json", {"modality_config": POOLER_OUTPUT}, "pooler_output"),
        ("sentence_bert_config.json", {"transformer_task": "fill-mask"}, "fill-mask"),
        ("sentence_bert_config.json", {"processing_kwargs": {"text": {"max_length": 9}}}, "kwargs"),
        ("sentence_bert_config.json", {"config_args": {"hidden_act": "relu"}}, "config_args"),
        ("2_Dense/config.json", {"module_input_name": "token_embeddings"}, "token_embeddings"),
        ("3_Normalize/config.json", {"module_output_name": "other"}, "module_output_name"),
        ("2_Dense/config.json", {"module_output_name": "scores"}, "must be the last"),
        ("sentence_bert_config.json", {"max_seq_length": torch.inf}, "max_seq_length is inf"),
        ("config_sentence_transformers.json", {"truncate_dim": -1}, "truncate_dim is -1"),
        ("config_sentence_transformers.json", {"default_prompt_name": "q"}, "none of its prompts"),
        ("2_Dense/config.json", {}, "2_Dense has no model.safetensors"),
    ],
)
def test_files_that_ask_for_another_vector_are_refused(tmp_path, file, changes, named):
    modules = ("Pooling", {}), ("Dense", {"out_features": 1}), ("Normalize", {})
    add_modules(write_encoder(tmp_path), *modules)
    (tmp_path / file).write_text(json.dumps({"out_features": 1} | changes))
    with pytest.raises(StartError, match=named):
        LLM(tmp_path)


def test_a_module_with_its_own_code_is_refused(tmp_path):
    path = add_modules(write_encoder(tmp_path), ("Pooling", {})) / "modules.json"
    path.write_text(path.read_text().replace("sentence_transformers.models.Pool", "own.Pool"))
    with pytest.raises(StartError, match=r"own\.Pooling"):
        LLM(tmp_path)


def test_token_types_that_the_model_lacks_are_refused_at_the_start(tmp_path):
    with pytest.raises(StartError, match="type_vocab_size"):
        LLM(write_cross_encoder(tmp_path, type_vocab_size=1))


@pytest.mark.parametrize(
    ("write", "settings", "named"),
    [
        (write_encoder, {"kv_cache_dtype": "int8"}, "--kv-cache-dtype"),
        (write_encoder, {"override_generation_config": {"top_k": 1}}, "--override-generation"),
        (write_encoder, {"pooler_config": {"dimensions": 55}}, "from 1 to 54"),
        (write_cross_encoder, {"pooler_config": {"dimensions": 1}}, "no dimensions"),
    ],
)
def test_a_setting_that_cannot_apply_is_refused(tmp_path, write, settings, named):
    with pytest.raises(StartError, match=named):
        LLM(write(tmp_path), **settings)
