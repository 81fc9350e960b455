"""Prompt lookup changes no bit, and backs off when it does not pay."""

import pytest

from corelm import SamplingParams, StartError, StructuredOutputsParams
from corelm.configs.speculation import Speculation
from corelm.server.engine.drafter import Drafter
from tests.checkpoints import TINY_BLOCK_BYTES, eager, random_tokens
from tests.servers import threaded_server

LOOKUP = {"method": "ngram", "num_speculative_tokens": 5, "prompt_lookup_min": 1}
FEW = list(range(64, 68))  # a to d: with so few tokens, many guesses are right and many wrong
PROMPTS = [random_tokens(length) for length in (5, 29, 250)]
CASES = {
    "greedy": {"temperature": 0, "logprobs": 2},
    "seeded": {"allowed_token_ids": FEW, "top_k": 2, "temperature": 0.3, "n": 2},
    "penalties": {"allowed_token_ids": FEW, "temperature": 0, "frequency_penalty": 0.02},
    "stop": {"allowed_token_ids": FEW[:2], "stop": ["abab", "bbbbb", "aaaaa"], "min_tokens": 20},
    "stop ids": {"allowed_token_ids": FEW[:2], "stop_token_ids": FEW[:1], "min_tokens": 17},
    "bad words": {"allowed_token_ids": FEW[:2], "bad_words": ["aaa", "bab"], "temperature": 0},
    "grammar": {"structured_outputs": StructuredOutputsParams(regex="(abc[de]){9}(xy){12}z")},
    "prompt scores": {"allowed_token_ids": FEW[:1], "prompt_logprobs": 1},
}


def drafted_and_right(engine):
    totals = {s.name: s.value for m in engine.metrics.registry.collect() for s in m.samples}
    return [totals[f"vllm:spec_decode_num_{kind}_tokens_total"] for kind in ("draft", "accepted")]


def essence(results):
    return [(result.outputs, result.prompt_logprobs) for result in results]


@pytest.mark.parametrize("case", CASES)
def test_same_bits_as_without(tiny, case):
    params = SamplingParams(max_tokens=90, seed=3, **CASES[case])
    plain, guessing = eager(tiny), eager(tiny, speculative_config=LOOKUP)
    expected = essence(plain.generate(PROMPTS, params))
    assert essence(guessing.generate(prompt, params)[0] for prompt in PROMPTS) == expected
    assert essence(guessing.generate(PROMPTS, params)) == expected
    drafted, right = drafted_and_right(guessing._engine)
    assert drafted >= right > 0


@pytest.mark.parametrize(
    "settings",
    [
        {"max_num_batched_tokens": 4},
        {"kv_cache_memory_bytes": 12 * TINY_BLOCK_BYTES},
        {"quantization": "int4", "kv_cache_dtype": "int8"},
        {"enforce_eager": False},
    ],
    ids=str,
)
def test_same_bits_under_other_settings_and_in_a_second_turn(tiny, settings):
    params = SamplingParams(max_tokens=90, seed=3, logprobs=1, **CASES["seeded"])
    results = []
    for lookup in (None, LOOKUP):
        llm = eager(tiny, speculative_config=lookup, **settings)
        first = llm.generate(PROMPTS, params)
        [second] = llm.generate(PROMPTS[2] + first[2].outputs[1].token_ids, params)
        assert second.num_cached_tokens == 320
        results.append(essence([*first, second]))
    drafted, right = drafted_and_right(llm._engine)
    assert results[0] == results[1] and drafted > right > 0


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


def test_drafts_grow_while_right_and_stop_while_wrong():
    drafter, tokens = Drafter(Speculation.of(LOOKUP)), [*range(100), 0]
    while len(tokens) < 120:
        draft = drafter.draft(tokens, running=1)
        tokens.append(tokens[-1] + 1)
    assert draft == [19, 20, 21, 22, 23]
    assert drafter.draft(tokens, running=5000) == []
    for token in range(90, 30, -7):
        tokens.append(token)
        draft = drafter.draft(tokens, running=1)
    assert draft == []


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"method": "eagle", "num_speculative_tokens": 3}, "only ngram"),
        (LOOKUP | {"model": "some/draft-model"}, "only ngram"),
        ({"method": "ngram"}, "needs num_speculative_tokens"),
        (LOOKUP | {"num_speculative_tokens": 0}, "from 1 to 32"),
        (LOOKUP | {"prompt_lookup_min": 4, "prompt_lookup_max": 3}, "above"),
        (LOOKUP | {"disable_by_batch_size": 4}, "disable_by_batch_size is not implemented"),
    ],
)
def test_bad_settings_are_refused(config, message):
    with pytest.raises(StartError, match=message):
        eager("unread", speculative_config=config)
