import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from corelm import SamplingParams
from corelm.model.sampling.sampler import Sampler
from corelm.model.sampling.scores import score

LOGITS = np.array([2.0, -1.0, 0.5, 1.9, 0.0, 1.0, -3.0, 1.2], np.float32)
IDS = np.arange(len(LOGITS))


def sampler(prompt=(), output=(), seed=0, **params):
    made = Sampler(SamplingParams(**params), prompt, seed, 0)
    for token in output:
        made.accept(token)
    return made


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
    expected = torch.tensor(LOGITS)[None] / 0.8
    for warper in warpers:
        expected = warper(None, expected)
    expected = expected[0].softmax(0).numpy()
    draw = sampler(temperature=0.8, **params)
    shares = np.bincount([draw.sample(LOGITS, IDS, at) for at in range(4000)], minlength=8) / 4000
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
    assert sampler(prompt, output, temperature=0, **params).sample(LOGITS, IDS, 0) == expected


@pytest.mark.parametrize("params", [{"temperature": 1e-4}, {"temperature": 1e-40}, {"top_p": 1e-9}])
def test_tiny_values_act_as_greedy(params):
    assert {sampler(**params).sample(LOGITS, IDS, at) for at in range(50)} == {0}


@given(
    st.integers(0, 999),
    st.sampled_from([0, 0.7, 2]),
    st.integers(1, 30),
    st.sampled_from([{}, {"top_p": 0.8}, {"repetition_penalty": 1.5, "frequency_penalty": 1.0}]),
)
def test_a_short_list_of_candidates_gives_the_same_token(seed, temperature, top_k, more):
    logits = np.random.default_rng(seed).integers(-20, 20, 500).astype(np.float32) / 4  # with ties
    order = np.argsort(-logits, kind="stable")
    draw = sampler(order[:9:2], order[1:6], seed, temperature=temperature, top_k=top_k, **more)
    short = np.sort(order[: draw.candidates()])
    assert draw.sample(logits[short], short, 5) == draw.sample(logits, np.arange(500), 5)


def test_scores_rank_ties_by_id():
    scores = score(np.array([1, 3, 3, 0], np.float32), 2, 2)
    assert [(s.token_id, s.rank) for s in (scores.chosen, *scores.top)] == [(2, 2), (1, 1), (2, 2)]
    assert scores.chosen.logprob == pytest.approx(3 - np.log(np.exp([1, 3, 3, 0]).sum()))
