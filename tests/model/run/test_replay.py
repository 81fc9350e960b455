"""Replayed steps."""

import pytest

from corelm import SamplingParams
from corelm.model.families.qwen3 import Qwen3Attention
from corelm.model.layers import LayerStack
from corelm.ops.runtime.tape import Tape
from tests.checkpoints import eager, random_tokens, replays, write_tiny


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("deep"), num_hidden_layers=5)


@pytest.mark.parametrize("enforce_eager", [True, False])
def test_a_replay_has_the_bits_of_a_plain_run(deep, monkeypatch, enforce_eager):
    replayed_steps, replay = [], Tape.replay
    llm = eager(deep, enforce_eager=enforce_eager, enable_prefix_caching=False)
    monkeypatch.setattr(Tape, "replay", lambda tape: replayed_steps.append(1) or replay(tape))
    prompts = [random_tokens(length) for length in (1, 30, 250)]
    params = [
        SamplingParams(max_tokens=n, seed=1, logprobs=2, ignore_eos=True) for n in (9, 40, 20)
    ]
    replayed = llm.generate(prompts, params)
    assert len(replayed_steps) > 30
    model = llm._engine.runner.model
    model.stack = LayerStack(model.layers, model.stack.run_layer)
    assert llm.generate(prompts, params) == replayed


@pytest.mark.parametrize("op", ["rms_norm", "rotary_embedding", "silu_and_mul", "linear"])
def test_an_op_in_plain_torch_switches_replay_off(deep, op):
    llm = eager(deep, compilation_config={"custom_ops": [f"-{op}"]})
    assert not replays(llm)


LATE_CHANGES = {
    "arithmetic": lambda x, positions: x * (1 + (positions[:, None] >= 16)),
    "item": lambda x, positions: x * 2 if positions[-1] >= 16 else x,
    "tolist": lambda x, positions: x * 2 if positions.tolist()[-1] >= 16 else x,
    "numpy": lambda x, positions: x * 2 if positions.numpy()[-1] >= 16 else x,
    "in a wide batch": lambda x, positions: x * 2 if len(x) > 40 else x,
}


@pytest.mark.parametrize(
    ("change", "enforce_eager"),
    [*((name, True) for name in LATE_CHANGES), ("item", False), ("in a wide batch", False)],
)
def test_a_step_in_which_torch_computes_is_not_replayed(deep, monkeypatch, change, enforce_eager):
    real, late = Qwen3Attention.forward, LATE_CHANGES[change]
    monkeypatch.setattr(
        Qwen3Attention, "forward", lambda op, x, layout: late(real(op, x, layout), layout.positions)
    )
    llm = eager(deep, enforce_eager=enforce_eager, enable_prefix_caching=False)
    prompts, params = (
        [[token] for token in range(48)],
        SamplingParams(max_tokens=20, seed=1, ignore_eos=True),
    )
    served, model = llm.generate(prompts, params), llm._engine.runner.model
    assert replays(llm) == (change == "in a wide batch")
    model.stack = LayerStack(model.layers, model.stack.run_layer)
    assert llm.generate(prompts, params) == served
