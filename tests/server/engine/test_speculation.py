"""No drafter changes a bit, and each backs off when it does not pay."""

import json
import shutil
from functools import cache

import pytest
import torch

from corelm import SamplingParams, StartError, StructuredOutputsParams
from corelm.server.engine.speculation.costs import Costs
from corelm.server.engine.speculation.draft_model import ModelDrafter
from tests.checkpoints import (
    TINY_BLOCK_BYTES,
    eager,
    edit_json,
    edit_weights,
    random_tokens,
    write_tiny,
)
from tests.servers import threaded_server

LOOKUP = {"method": "ngram", "num_speculative_tokens": 5, "prompt_lookup_min": 1}
FEW = list(range(64, 68))  # a to d: with so few tokens, many guesses are right and many wrong
PROMPTS = [random_tokens(length) for length in (5, 29, 250)]
KINDS = ["lookup", "model", "itself"]
CASES = {
    "greedy": {"temperature": 0, "logprobs": 2},
    "seeded": {"allowed_token_ids": FEW, "top_k": 2, "temperature": 0.3, "n": 2},
    "penalties": {"allowed_token_ids": FEW, "temperature": 0, "frequency_penalty": 0.02},
    "stop": {"allowed_token_ids": FEW[:2], "stop": ["abab", "bbbbb", "aaaaa"], "min_tokens": 20},
    "stop ids": {"allowed_token_ids": FEW[:2], "stop_token_ids": FEW[:1], "min_tokens": 17},
    "bad words": {"allowed_token_ids": FEW[:2], "bad_words": ["aaa", "bab"], "temperature": 0},
    "grammar": {
        "structured_outputs": StructuredOutputsParams(regex="(a{4}[ab]c){9}a{12}z"),
        "logit_bias": {FEW[0]: 9},
    },
    "prompt scores": {"allowed_token_ids": FEW[:1], "prompt_logprobs": 1},
}


@pytest.fixture(autouse=True)
def fixed_costs(monkeypatch):
    """A row costs a fifteenth of a step, and drafting nothing, whatever the real times."""

    def gain(costs, chance, depth):
        return chance * 1000 / costs.sequences - 200 / 3

    monkeypatch.setattr(Costs, "gain", gain)


def add_noise(weights):
    for name, weight in weights.items():
        weights[name] = weight + 0.02 * torch.randn_like(weight)


@pytest.fixture(scope="module")
def drafters(tmp_path_factory):
    """Each drafter's config, for a model. The draft model is that model with noise."""

    @cache
    def configs(folder):
        noisy = shutil.copytree(folder, tmp_path_factory.mktemp("draft") / "noisy")
        edit_weights(noisy, add_noise)
        return {
            "lookup": LOOKUP,
            "model": {"model": str(noisy)},
            "itself": {"quantization": "int4"},
        }

    return configs


def guessing_llm(folder, config, **settings):
    llm = eager(folder, speculative_config=config, **settings)
    del llm._engine.speculator.drafters[:-1]  # so that the one under test makes every draft
    return llm


def drafted_and_right(engine):
    totals = {s.name: s.value for m in engine.metrics.registry.collect() for s in m.samples}
    return [totals[f"vllm:spec_decode_num_{kind}_tokens_total"] for kind in ("draft", "accepted")]


def essence(results):
    return [(result.outputs, result.prompt_logprobs) for result in results]


@pytest.mark.parametrize("case", CASES)
def test_same_bits_as_without(tiny, drafters, case):
    params = SamplingParams(max_tokens=90, seed=3, **CASES[case])
    expected = essence(eager(tiny).generate(PROMPTS, params))
    for config in drafters(tiny).values():
        guessing = guessing_llm(tiny, config)
        assert essence(guessing.generate(prompt, params)[0] for prompt in PROMPTS) == expected
        assert essence(guessing.generate(PROMPTS, params)) == expected
        drafted, right = drafted_and_right(guessing._engine)
        assert drafted >= right > 0, config


def two_turns(llm, **more):
    params = SamplingParams(max_tokens=90, seed=3, logprobs=1, **CASES["seeded"] | more)
    first = llm.generate(PROMPTS, params)
    [second] = llm.generate(PROMPTS[2] + first[2].outputs[1].token_ids, params)
    assert second.num_cached_tokens > 0
    return essence([*first, second])


@pytest.mark.parametrize(
    "settings",
    [
        {"max_num_batched_tokens": 4},
        {"kv_cache_memory_bytes": 12 * TINY_BLOCK_BYTES},
        {"quantization": "int8", "kv_cache_dtype": "int8"},
        pytest.param({"enforce_eager": False}, marks=pytest.mark.long),
    ],
    ids=str,
)
def test_same_bits_under_other_settings_and_in_a_second_turn(tiny, drafters, settings):
    expected = two_turns(eager(tiny, **settings))
    for kind, config in drafters(tiny).items():
        own = dict(settings)
        if "kv_cache_memory_bytes" in own and kind == "model":  # whose blocks are twice as large
            own["kv_cache_memory_bytes"] *= 2
        llm = guessing_llm(tiny, config, **own)
        assert two_turns(llm) == expected
        drafted, right = drafted_and_right(llm._engine)
        assert drafted > right > 0
        assert llm._engine.scheduler.preemptions or "kv_cache_memory_bytes" not in own


@pytest.mark.parametrize("more", [{}, {"bad_words": ["aaa", "bab"]}], ids=str)
def test_a_recurrent_state_is_wound_back(tmp_path, drafters, more):
    folder = write_tiny(tmp_path, "qwen3_5_text")
    expected = two_turns(eager(folder), **more)
    for config in drafters(folder).values():
        llm = guessing_llm(folder, config)
        assert two_turns(llm, **more) == expected
        drafted, right = drafted_and_right(llm._engine)
        states = llm._engine.scheduler.states
        states.end_step()
        assert drafted > right > 0 and states.slots.free == states.slots.size


@pytest.mark.parametrize("model_type", ["qwen3", "qwen3_5_text"])
def test_a_draft_model_with_the_same_weights_is_always_right(tmp_path, model_type):
    """It has the right cache, states, penalties and noise, after a long or cached prompt too."""
    folder = write_tiny(tmp_path, model_type)
    llm = guessing_llm(folder, {"model": str(folder)})
    params = SamplingParams(max_tokens=70, seed=1, top_p=0.9, presence_penalty=1, ignore_eos=True)
    for prompts in (PROMPTS, [random_tokens(400), PROMPTS[2][:100]]):
        llm.generate(prompts, params)
    drafted, right = drafted_and_right(llm._engine)
    assert drafted == right > 200


@pytest.mark.parametrize("model_type", ["qwen3", "qwen3_5_text"])
def test_hints_save_steps_and_change_no_guess(tmp_path, model_type, monkeypatch):
    """A recurrent draft model must take none."""
    steps, guess = [], ModelDrafter._guess
    monkeypatch.setattr(ModelDrafter, "_guess", lambda *args: steps.append(1) or guess(*args))
    folder = write_tiny(tmp_path, model_type)
    llm = guessing_llm(folder, {"model": str(folder)})
    params = SamplingParams(max_tokens=200, seed=1, frequency_penalty=0.3, allowed_token_ids=FEW)
    llm.generate(PROMPTS[0], params)
    drafted, right = drafted_and_right(llm._engine)
    assert drafted == right > 100
    assert drafted > 1.1 * len(steps) or model_type != "qwen3"


@pytest.mark.parametrize("sizes", [(300, 400), (400, 300)])
def test_vocabularies_may_be_padded_to_different_sizes(tmp_path, sizes):
    served, draft = (write_tiny(tmp_path / str(size), vocab_size=size) for size in sizes)
    params = SamplingParams(
        max_tokens=60, seed=1, repetition_penalty=1.1, logit_bias={sizes[0] - 1: 5}
    )
    llm = guessing_llm(served, {"model": str(draft), "quantization": "int8"})
    assert essence(llm.generate(PROMPTS, params)) == essence(
        eager(served).generate(PROMPTS, params)
    )
    assert drafted_and_right(llm._engine)[0]


def test_another_tokenizer_is_refused_by_name(tiny, tiny_copy):
    path = tiny_copy / "tokenizer.json"
    model = json.loads(path.read_text())["model"]
    model["vocab"] |= {"a": model["vocab"]["b"], "b": model["vocab"]["a"]}
    edit_json(path, model=model)
    with pytest.raises(StartError, match=f"tokenizer of {tiny_copy} differs.* 'b'"):
        eager(tiny, speculative_config={"model": str(tiny_copy)})


def test_a_draft_model_is_in_the_memory_plan(tiny):
    configs = None, {"model": str(tiny)}, {"quantization": "int4"}
    llms = [
        eager(tiny, speculative_config=c, kv_cache_memory_bytes=40 * TINY_BLOCK_BYTES)
        for c in configs
    ]
    assert [llm._engine.scheduler.pool.size for llm in llms] == [40, 20, 40]


def test_a_stream_keeps_its_text_and_scores(tiny, client):
    body = {"model": "", "prompt": "abab", "max_tokens": 60, "logprobs": 1, "temperature": 0}
    body["extra_body"] = {"allowed_token_ids": FEW[:2]}
    [expected] = client.openai.completions.create(**body).choices
    with threaded_server(tiny, speculative_config=LOOKUP) as guessing:
        chunks = [
            chunk.choices[0] for chunk in guessing.openai.completions.create(stream=True, **body)
        ]
    assert len(chunks) < 50 and "".join(chunk.text for chunk in chunks) == expected.text
    for name in ("token_logprobs", "text_offset"):
        streamed = [value for chunk in chunks for value in getattr(chunk.logprobs, name)]
        assert streamed == getattr(expected.logprobs, name)


@pytest.mark.parametrize("kind", KINDS)
def test_a_large_batch_gets_no_drafts(tiny, drafters, kind):
    llm = guessing_llm(tiny, drafters(tiny)[kind])
    llm.generate(
        [1], SamplingParams(n=16, max_tokens=40, ignore_eos=True, allowed_token_ids=FEW[:1])
    )
    assert drafted_and_right(llm._engine) == [0, 0]


def test_a_draft_model_that_is_always_wrong_is_seldom_asked(tiny, tiny_copy, monkeypatch):
    edit_weights(tiny_copy, lambda weights: weights["model.norm.weight"].neg_())
    llm, asked, guess = guessing_llm(tiny, {"model": str(tiny_copy)}), [], ModelDrafter._guess
    monkeypatch.setattr(ModelDrafter, "_guess", lambda *args: asked.append(1) or guess(*args))
    params = SamplingParams(max_tokens=300, temperature=0, ignore_eos=True)
    llm.generate([1], params)
    asked.clear()
    llm.generate([2], params)
    assert len(asked) < 30 and drafted_and_right(llm._engine)[1] == 0


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"method": "eagle", "num_speculative_tokens": 3}, "eagle is not implemented"),
        (LOOKUP | {"model": "some/draft-model"}, "name one drafter"),
        ({"num_speculative_tokens": 3}, "name one drafter"),
        ({"model": 7}, "model is a name"),
        ({"quantization": "hqq"}, "draft model: --quantization hqq is not implemented"),
        (LOOKUP | {"num_speculative_tokens": 0}, "from 1 to 32"),
        (LOOKUP | {"prompt_lookup_min": 4, "prompt_lookup_max": 3}, "above"),
        (LOOKUP | {"disable_by_batch_size": 4}, "disable_by_batch_size is not implemented"),
    ],
)
def test_bad_settings_are_refused(config, message):
    with pytest.raises(StartError, match=message):
        eager("unread", speculative_config=config)
