"""The offline engine, and the promise of the same bits."""

import math

import pytest
import torch
from transformers import AutoModelForCausalLM

from corelm import RequestError, SamplingParams
from corelm.model.run.runner import Runner
from tests.checkpoints import (
    TINY_BLOCK_BYTES,
    eager,
    edit_json,
    edit_weights,
    essence,
    random_tokens,
    write_tiny,
)

PROMPTS = [random_tokens(230) + random_tokens(tail, seed=tail) for tail in (1, 9, 26, 27, 58, 90)]
PARAMS = [
    SamplingParams(max_tokens=64, ignore_eos=True, seed=7, **more)
    for more in (
        {"temperature": 0, "logprobs": 2},
        {"temperature": 0},
        {"logprobs": 1, "prompt_logprobs": 1},
        {"top_k": 20, "top_p": 0.9, "n": 2},
        {"top_k": 5, "repetition_penalty": 1.3, "frequency_penalty": 0.5},
        {"min_p": 0.05, "logprobs": 0},
    )
]


def solo_runs(folder, **settings):
    llm = eager(folder, enable_prefix_caching=False, **settings)
    return essence(llm.generate(*request)[0] for request in zip(PROMPTS, PARAMS, strict=True))


FORMATS = [
    {"dtype": "bfloat16"},
    {"dtype": "float32"},
    {"quantization": "int8"},
    {"quantization": "int5"},
    {"quantization": "int4", "kv_cache_dtype": "int8"},
]


@pytest.mark.parametrize("formats", FORMATS, ids=str)
def test_same_bits_in_a_batch_and_from_a_warm_cache(tiny, isa, formats):
    expected, llm = solo_runs(tiny, isa=isa, **formats), eager(tiny, isa=isa, **formats)
    assert essence(llm.generate(PROMPTS, PARAMS)) == expected
    warm = llm.generate(PROMPTS, PARAMS)
    assert essence(warm) == expected
    assert [result.num_cached_tokens for result in warm] == [224, 224, 0, 256, 256, 288]


@pytest.mark.parametrize("mode", [{}, {"enforce_eager": False}, FORMATS[-1]], ids=str)
@pytest.mark.parametrize(
    "settings",
    [
        {"max_num_batched_tokens": 1},
        {"max_num_batched_tokens": 45},
        {"max_num_seqs": 2},
        {"threads": 1},
        {"threads": 7},
    ],
    ids=str,
)
def test_same_bits_at_any_chunk_size_and_thread_count(tiny, settings, mode):
    llm = eager(tiny, **mode, **settings)
    assert essence(llm.generate(PROMPTS, PARAMS)) == solo_runs(tiny, **mode)


@pytest.mark.parametrize(("formats", "blocks"), [({}, 17), (FORMATS[-1], 16)], ids=str)
@pytest.mark.parametrize("caches", [True, False])
def test_same_bits_after_preemption(tiny, caches, formats, blocks):
    llm = eager(
        tiny, kv_cache_memory_bytes=17 * TINY_BLOCK_BYTES, enable_prefix_caching=caches, **formats
    )
    assert essence(llm.generate(PROMPTS, PARAMS)) == solo_runs(tiny, **formats)
    scheduler = llm._engine.scheduler
    assert scheduler.preemptions > 0
    assert scheduler.pool.free == scheduler.pool.size == blocks


def test_stale_nan_in_the_cache_changes_nothing(tiny):
    prompts, budget = [random_tokens(3), random_tokens(21)], 8 * TINY_BLOCK_BYTES
    llm = eager(tiny, kv_cache_memory_bytes=budget)
    with torch.inference_mode():
        caches = [op.cache.data for op in llm._engine.runner.model.walk() if op.cache_spec]
        assert [cache.fill_(math.nan).isnan().all() for cache in caches] == [True, True]
    assert llm.generate(prompts, PARAMS[0]) == eager(tiny).generate(prompts, PARAMS[0])


@pytest.mark.parametrize("enforce_eager", [True, False])
def test_greedy_tokens_equal_transformers(tiny, enforce_eager):
    prompt = random_tokens(50)
    model = AutoModelForCausalLM.from_pretrained(tiny, dtype=torch.float32)
    expected = model.generate(torch.tensor([prompt]), max_new_tokens=40, do_sample=False)
    [result] = eager(tiny, dtype="float32", enforce_eager=enforce_eager).generate(
        {"prompt_token_ids": prompt}, SamplingParams(temperature=0, max_tokens=40)
    )
    assert result.outputs[0].token_ids == expected[0, 50:].tolist()


def test_a_request_larger_than_the_cache_ends_by_length(tiny):
    llm = eager(tiny, kv_cache_memory_bytes=2 * TINY_BLOCK_BYTES)
    for _ in range(2):
        params = SamplingParams(max_tokens=50, ignore_eos=True)
        outputs = [result.outputs[0] for result in llm.generate([random_tokens(60), [1]], params)]
        ends = [(len(output.token_ids), output.finish_reason) for output in outputs]
        assert ends == [(4, "length"), (50, "length")]


def test_seeds(tiny):
    def draws(engine_seed, **params):
        results = eager(tiny, seed=engine_seed).generate(["a", "a"], SamplingParams(n=2, **params))
        return [tuple(output.token_ids) for result in results for output in result.outputs]

    assert draws(1) == draws(1) != draws(2)
    assert len(set(draws(1))) == 4
    assert draws(1, seed=5) == draws(2, seed=5)
    assert len(set(draws(1, seed=5))) == 2


def test_the_models_own_defaults_and_stop_ids_apply(tiny_copy):
    [greedy] = eager(tiny_copy).generate("Hi", SamplingParams(temperature=0))[0].outputs
    stop_ids = [257, greedy.token_ids[3]]
    edit_json(tiny_copy / "generation_config.json", top_k=1, eos_token_id=stop_ids)
    [output] = eager(tiny_copy).generate("Hi")[0].outputs
    assert output.token_ids == greedy.token_ids[: greedy.token_ids.index(stop_ids[1]) + 1]
    assert output.finish_reason == "stop"


def test_a_bad_prompt_leaves_the_engine_usable(tiny):
    llm = eager(tiny)
    with pytest.raises(RequestError, match="token ids"):
        llm.generate([[1], [-1]])
    assert [result.prompt for result in llm.generate(["a", [2]])] == ["a", None]


def test_an_interrupted_step_leaves_nothing_in_the_prefix_cache(tiny, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    llm = eager(tiny)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Runner, "run", interrupt)
        llm.generate(PROMPTS[0], PARAMS[0])
    assert llm.generate(PROMPTS[0], PARAMS[0]) == eager(tiny).generate(PROMPTS[0], PARAMS[0])


@pytest.mark.parametrize("cache", ["auto", "int8"])
@pytest.mark.parametrize("ops", [[], ["-paged_attention"]], ids=["kernel", "native"])
def test_a_failed_request_leaves_a_sound_prefix(tmp_path, isa, cache, ops):
    damaged = "model.embed_tokens.weight"
    edit_weights(write_tiny(tmp_path), lambda weights: weights[damaged][299].fill_(math.nan))
    settings = {"isa": isa, "kv_cache_dtype": cache, "compilation_config": {"custom_ops": ops}}
    llm, clean = eager(tmp_path, **settings), random_tokens(70)
    params = SamplingParams(max_tokens=3, temperature=0, logprobs=1)
    failing = llm._engine.validator.request([[*clean[:68], 299, 5, 6]], params)
    llm._engine.add(failing)
    while not (events := llm._engine.step()):
        pass
    [result] = llm.generate(clean, params)
    assert events[0].error and result.num_cached_tokens == 64
    assert result.outputs == eager(tmp_path, **settings).generate(clean, params)[0].outputs
