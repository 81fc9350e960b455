"""Gemma 4's assistant changes no bit of an answer, and its own outputs are transformers'."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from corelm import StartError
from corelm.model.drafters import load
from corelm.model.drafters.clusters import UNSCORED
from tests.checkpoints import OWN_SIZES, TINY, eager, edit_json, randomized, write_tiny
from tests.server.engine.test_speculation import (
    PROMPTS,
    drafted_and_right,
    fixed_costs,  # noqa: F401
    guessing_llm,
)
from tests.server.engine.test_speculation_heads import (
    PLAIN,
    TWO_TOKENS,
    head_of,
    recorded_guesses,
    turns,
)

CLUSTERS = {"use_ordered_embeddings": True, "num_centroids": 20, "centroid_intermediate_top_k": 7}
ONE_PROJECTION = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
SMALL_STEPS = {"max_num_batched_tokens": 64, "max_num_seqs": 4}  # so that windows have a pool
WINDOW = OWN_SIZES["gemma4_text"]["sliding_window"]


def write_assistant(folder, text=None, **options):
    own = {"hidden_size": 22, "intermediate_size": 31, "num_hidden_layers": 3}
    own |= {"layer_types": ["sliding_attention"] * 2 + ["full_attention"]}
    own |= {"vocab_size_per_layer_input": 0, "hidden_size_per_layer_input": 0}
    own |= {"num_kv_shared_layers": 3, "final_logit_softcapping": None, "model_type": "gemma4_text"}
    config = AutoConfig.for_model(
        "gemma4_assistant",
        text_config=TINY | OWN_SIZES["gemma4_text"] | own | (text or {}),
        **{"backbone_hidden_size": TINY["hidden_size"]} | options,
    )
    assistant = randomized(AutoModelForCausalLM.from_config(config))
    if assistant.masked_embedding:
        assistant.masked_embedding.token_ordering = torch.randperm(TINY["vocab_size"])
    assistant.bfloat16().save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("gemma"), "gemma4_text")


@torch.inference_mode()
def expected_outputs(model, assistant, tokens, guesses):
    """As transformers' generate calls it, with the window that its cache holds in decoding."""
    known = model.model(torch.tensor([tokens[:-1]]), return_shared_kv_states=True)
    shared, state = dict(known.shared_kv_states), known.last_hidden_state[:, -1:]
    shared["sliding_attention"] = tuple(t[:, :, -WINDOW:] for t in shared["sliding_attention"])
    for token in (tokens[-1], *guesses):
        joined = torch.cat([model.model.embed_tokens(torch.tensor([[token]])), state], dim=-1)
        position = torch.tensor([[len(tokens) - 1]])
        outputs = assistant(inputs_embeds=joined, position_ids=position, shared_kv_states=shared)
        state = outputs.last_hidden_state
    return state[0, 0], outputs.logits[0, 0]


@pytest.mark.parametrize(
    ("text", "options"),
    [({}, CLUSTERS), (ONE_PROJECTION, {"tie_word_embeddings": False})],
    ids=["clusters", "every layer has a cache"],
)
@torch.inference_mode()
def test_outputs_match_transformers(tmp_path, text, options):
    unshared = {"num_kv_shared_layers": 0} if text else {}
    served = write_tiny(tmp_path / "model", "gemma4_text", **text, **unshared)
    folder = write_assistant(tmp_path / "assistant", text, **options)
    llm = guessing_llm(served, {"model": str(folder)}, dtype="float32", **SMALL_STEPS)
    runner = head_of(llm).runner
    assert bool(runner.replayer) == (options != CLUSTERS) and llm._engine.scheduler.window_pool
    with recorded_guesses() as seen:
        llm.generate(PROMPTS, TWO_TOKENS)
    oracles = [
        AutoModelForCausalLM.from_pretrained(f, dtype=torch.float32) for f in (served, folder)
    ]
    later = [each for each in seen if each[1]][-3:]
    at_edges = [each for each in seen if (len(each[0]) - WINDOW) % 32 == 0]  # of a window's blocks
    assert later and at_edges
    for tokens, guesses, job in seen[:: 1 + len(seen) // 8] + later + at_edges:
        state, logits = expected_outputs(*oracles, tokens, guesses)
        assert (torch.from_numpy(runner.next_states(job)[0]) - state).abs().max() < 1e-3
        ours = runner.model.lm_head(torch.from_numpy(job.hidden), 0)[0][0]
        is_scored = logits > logits.min() if options == CLUSTERS else logits.isfinite()
        assert is_scored.equal(ours > UNSCORED) and (ours - logits)[is_scored].abs().max() < 1e-3


@pytest.mark.parametrize(
    ("options", "config", "settings"),
    [
        (CLUSTERS, {"method": "gemma4_mtp"}, {"quantization": "int4", "kv_cache_dtype": "int8"}),
        ({}, {"quantization": "int8"}, SMALL_STEPS),
        pytest.param({}, {}, {"enforce_eager": False}, marks=pytest.mark.long),
    ],
    ids=str,
)
def test_same_bits_as_without(gemma, tmp_path, monkeypatch, options, config, settings):
    expected = turns(eager(gemma, **PLAIN, **settings))
    config = config | {"model": str(write_assistant(tmp_path / "assistant", **options))}
    for _ in ("cold", "warm"):
        llm = guessing_llm(gemma, config, cache_dir=str(tmp_path / "prepared"), **settings)
        assert turns(llm) == expected
        drafted, right = drafted_and_right(llm._engine)
        assert drafted > right > 0
        llm._engine.prepared.finish()
        monkeypatch.setattr(load, "Loader", None)


def test_an_assistant_for_another_model_is_refused(gemma, tiny, tmp_path):
    for index, (served, options, message) in enumerate(
        [
            (tiny, {}, "keys and values of a shape"),
            (gemma, {"text": {"head_dim": 18}}, "keys and values of a shape"),
            (gemma, {"backbone_hidden_size": 50}, "vocabulary and width"),
        ]
    ):
        folder = write_assistant(tmp_path / str(index), **options)
        with pytest.raises(StartError, match=f"--speculative-config: .*{message}"):
            eager(served, speculative_config={"model": str(folder)})
    edit_json(folder / "config.json", **CLUSTERS | {"num_centroids": 7})
    with pytest.raises(StartError, match="num_centroids must divide"):
        eager(gemma, speculative_config={"model": str(folder)})
