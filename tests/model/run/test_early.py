"""Steps that begin before the scheduler has asked for them."""

import ctypes
import gc
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

from corelm import SamplingParams
from corelm.model.run.runner import Runner
from tests.checkpoints import eager, random_tokens, write_tiny

ENDLESS = SamplingParams(max_tokens=400, temperature=0, ignore_eos=True)


def replies(llm, prompts, params):
    return [result.outputs for result in llm.generate(prompts, params)]


def early_steps(llm, monkeypatch):
    """For each later step, how long it had run early. Every other one gets the time to end."""
    engine, steps, step = llm._engine, [], llm._engine.step

    def noted_step():
        time.sleep(len(steps) % 2 * 0.002)
        events = step()
        steps.append(engine.runner.head_start)
        return events

    monkeypatch.setattr(engine, "step", noted_step)
    return steps


def begin(engine, steps=3):
    engine.add(request := engine.validator.request([random_tokens(5)], ENDLESS))
    for _ in range(steps):
        engine.step()
    assert is_in_a_region()
    return request


def is_in_a_region():
    """There, the user's own torch would have one thread."""
    return bool(ctypes.CDLL("libgomp.so.1").omp_get_level())


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("qwen3", {"threads": 2}),
        ("qwen3", {"threads": 7, "quantization": "int8", "kv_cache_dtype": "int8"}),
        ("qwen3", {"threads": 3, "max_model_len": 128, "kv_cache_memory_bytes": 1 << 17}),
        ("gemma3_text", {"threads": 2}),
    ],
    ids=["plain", "int8", "preemptions", "windows"],
)
def test_they_change_no_token(tmp_path, monkeypatch, model_type, settings):
    llm = eager(write_tiny(tmp_path, model_type), prompt_lookup=False, **settings)
    prompts = [random_tokens(length) for length in (1, 30, 31, 40, 7, 9)]
    params = [SamplingParams(max_tokens=20 + 13 * i, seed=i, ignore_eos=True) for i in range(6)]
    params[0] = replace(params[0], logprobs=2)
    params[1] = replace(params[1], presence_penalty=1)
    params[5] = replace(params[5], temperature=0)
    steps = early_steps(llm, monkeypatch)
    early = replies(llm, prompts, params)
    assert sum(map(bool, steps)) > 30 and not is_in_a_region()
    assert bool(llm._engine.scheduler.preemptions) == ("max_model_len" in settings)
    assert replies(llm, prompts, params) == early  # from the prefix cache
    llm._engine.runner = Runner(llm._engine.runner.model)
    llm._engine.reset()
    assert replies(llm, prompts, params) == early


def test_a_recurrent_model_has_none(tmp_path, monkeypatch):
    llm = eager(write_tiny(tmp_path, "lfm2"), threads=2, prompt_lookup=False)
    steps = early_steps(llm, monkeypatch)
    replies(llm, [[1]], replace(ENDLESS, max_tokens=9))
    assert steps == [0] * 9


@pytest.mark.parametrize("end", ["abort", "reset", "resize", "kernel"])
def test_one_ends_with_its_request_or_its_team(tiny, end):
    engine = eager(tiny, threads=2, prompt_lookup=False)._engine
    request = begin(engine)
    {
        "abort": lambda: engine.abort(request),
        "reset": engine.reset,
        "resize": lambda: engine.team.resize(1),
        "kernel": lambda: engine.runner.model.embed_tokens(torch.tensor([1], dtype=torch.int32)),
    }[end]()
    assert not is_in_a_region()
    engine.team.resize(2)


def test_an_engine_or_its_thread_may_end_during_one(tiny):
    begin(eager(tiny, threads=2, prompt_lookup=False)._engine)
    gc.collect()
    assert not is_in_a_region()
    with ThreadPoolExecutor(1) as thread:
        engine = thread.submit(eager, tiny, threads=2, prompt_lookup=False).result()._engine
        thread.submit(begin, engine).result()
    assert [len(event.token_ids) for event in engine.step()] == [1]
    engine.reset()
