"""Replayed steps."""

import pytest

from corelm import SamplingParams
from corelm.ops.runtime.tape import Tape
from tests.checkpoints import eager, random_tokens, write_tiny


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("deep"), num_hidden_layers=5)


@pytest.mark.parametrize("enforce_eager", [True, False])
def test_a_replay_has_the_bits_of_a_plain_run(deep, monkeypatch, enforce_eager):
    replays, replay = [], Tape.replay
    llm = eager(deep, enforce_eager=enforce_eager, enable_prefix_caching=False)
    monkeypatch.setattr(Tape, "replay", lambda tape: replays.append(1) or replay(tape))
    prompts = [random_tokens(length) for length in (1, 30, 250)]
    params = [
        SamplingParams(max_tokens=n, seed=1, logprobs=2, ignore_eos=True) for n in (9, 40, 20)
    ]
    replayed = llm.generate(prompts, params)
    assert len(replays) > 30
    llm._engine.runner.decoder.stack.replays = False
    assert llm.generate(prompts, params) == replayed


@pytest.mark.parametrize("op", ["rms_norm", "rotary_embedding", "silu_and_mul", "linear"])
def test_an_op_in_plain_torch_switches_replay_off(deep, op):
    llm = eager(deep, compilation_config={"custom_ops": [f"-{op}"]})
    assert not llm._engine.runner.decoder.stack.replays
