import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from corelm import SamplingParams
from corelm.configs.ops import OpConfig
from corelm.model.sampling.adjustments import Biases, StepTable
from corelm.model.sampling.sampler import Sampler
from corelm.model.sampling.scores import score
from corelm.ops.runtime.isa import choose_level
from corelm.ops.sampler import TokenSampler
from corelm.ops.vocabulary import NO_MASK

LOGITS = torch.tensor([2.0, -1.0, 0.5, 1.9, 0.0, 1.0, -3.0, 1.2])
KERNEL = TokenSampler(OpConfig(choose_level("auto")))


def sampler(prompt=(), output=(), seed=0, **params):
    biases = Biases(params.get("logit_bias", {}), 1000)
    made = Sampler(SamplingParams(**params), prompt, seed, 0, biases)
    made.accept(output)
    return made


def draw(sampler, positions, logits=LOGITS, ids=NO_MASK, ahead=()):
    draws, table = [sampler.draw(at, ahead) for at in positions], StepTable()
    settings = [(*own, *table.span(biases), *table.span(others)) for own, biases, others in draws]
    settings, table = torch.tensor(settings, dtype=torch.float64), table.joined()
    rows = (x.expand(len(settings), -1) if len(x) else x for x in (logits, ids))
    return KERNEL(*rows, NO_MASK, settings, torch.from_numpy(table)).tolist()


@pytest.mark.parametrize(
    ("params", "warpers"),
    [
        ({}, []),
        ({"top_k": 3}, [TopKLogitsWarper(3)]),
        ({"top_p": 0.8}, [TopPLogitsWarper(0.8)]),
        ({"min_p": 0.2}, [MinPLogitsWarper(0.2)]),
        ({"top_k": 4, "top_p": 0.7}, [TopKLogitsWarper(4), TopPLogitsWarper(0.7)]),
    ],
)
def test_draws_follow_transformers_distribution(params, warpers):
    expected = LOGITS[None] / 0.8
    for warper in warpers:
        expected = warper(None, expected)
    expected = expected[0].softmax(0).numpy()
    shares = np.bincount(draw(sampler(temperature=0.8, **params), range(4000)), minlength=8) / 4000
    assert np.abs(shares - expected).max() < 0.025  # over three standard errors
    assert not shares[expected == 0].any()


@pytest.mark.parametrize(
    ("params", "prompt", "output", "expected"),
    [
        ({"repetition_penalty": 2.0}, [0], [3], 7),
        ({"presence_penalty": 0.2}, [0], [], 0),
        ({"presence_penalty": 0.06}, [], [0, 0], 0),
        ({"frequency_penalty": 0.06}, [], [0, 0], 3),
        ({"frequency_penalty": -2.0}, [], [1, 1], 1),
    ],
)
def test_penalties(params, prompt, output, expected):
    assert draw(sampler(prompt, output, temperature=0, **params), [0]) == [expected]
    drafted = sampler(prompt, output[:1], temperature=0, **params)
    assert draw(drafted, [0], ahead=output[1:]) == [expected]


@pytest.mark.parametrize("params", [{"temperature": 1e-4}, {"temperature": 1e-40}, {"top_p": 1e-9}])
def test_tiny_values_act_as_greedy(params):
    assert set(draw(sampler(**params), range(50))) == {0}


@given(
    st.integers(0, 999),
    st.sampled_from([0, 0.7, 2]),
    st.integers(1, 30),
    st.sampled_from([{}, {"top_p": 0.8}, {"repetition_penalty": 1.5, "frequency_penalty": 1.0}]),
)
def test_a_short_list_of_candidates_gives_the_same_token(seed, temperature, top_k, more):
    logits = np.random.default_rng(seed).integers(-20, 20, 500).astype(np.float32) / 4  # with ties
    logits = torch.from_numpy(logits)
    order = logits.argsort(descending=True, stable=True).tolist()
    made = sampler(order[:9:2], order[1:6], seed, temperature=temperature, top_k=top_k, **more)
    short = torch.tensor(order[: made.candidates()], dtype=torch.int32)
    assert draw(made, [5], logits[short], short) == draw(made, [5], logits)


@pytest.mark.parametrize(
    ("params", "released"),
    [
        ({}, [4184, 806, 1734, 509, 1570, 5889]),
        ({"temperature": 0.7, "top_p": 0.3}, [1743, 6594, 5565, 1265, 6674, 5889]),
        ({"top_k": 40, "top_p": 0.8}, [4091, 6594, 5585, 2558, 7532, 7063]),
        ({"top_k": 2000, "min_p": 0.7}, [1743, 6594, 1734, 1265, 1570, 5889]),
    ],
)
def test_a_seed_draws_the_tokens_of_earlier_releases(params, released):
    logits = torch.arange(9000.0).square().remainder(1009) / 300
    assert draw(sampler(seed=-5, **params), range(6), logits) == released


def test_counting_a_token_writes_one_row_however_long_the_text():
    made = sampler(range(5000), range(3000, 9000), repetition_penalty=1.1, presence_penalty=1)
    before = made.draw(0, ())[2]
    copy = before.copy()
    made.accept([7])
    after = made.draw(0, ())[2]
    assert np.shares_memory(before, after) and (copy != after).any(axis=1).sum() == 1


def test_scores_rank_ties_by_id():
    scores = score(np.array([1, 3, 3, 0], np.float32), 2, 2)
    assert [(s.token_id, s.rank) for s in (scores.chosen, *scores.top)] == [(2, 2), (1, 1), (2, 2)]
    assert scores.chosen.logprob == pytest.approx(3 - np.log(np.exp([1, 3, 3, 0]).sum()))
