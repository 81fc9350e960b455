"""Replayed steps."""

import pytest
import torch

from corelm import SamplingParams
from corelm.model.families.qwen3 import Qwen3Attention
from corelm.model.run.batch import Chunk, flatten
from corelm.model.run.prefill_replay import LEAST_TOKENS, ReplayedStack
from corelm.model.run.runner import Job
from corelm.model.sampling.sampler import Sampler
from corelm.ops.runtime.compiled_recording import CompiledRecording
from corelm.ops.runtime.recording import Recording
from tests.checkpoints import eager, random_tokens, replays, write_tiny


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("deep"), num_hidden_layers=5)


@pytest.mark.parametrize("enforce_eager", [True, False])
def test_a_replay_has_the_bits_of_a_plain_run(deep, monkeypatch, enforce_eager):
    kind = Recording if enforce_eager else CompiledRecording
    replayed_steps, replay = [], kind.replay
    llm = eager(deep, enforce_eager=enforce_eager, enable_prefix_caching=False)
    monkeypatch.setattr(
        kind, "replay", lambda *args: replayed_steps.append(args[1]) or replay(*args)
    )
    prompts = [random_tokens(length) for length in (1, 30, 250)]
    params = [
        SamplingParams(max_tokens=n, seed=1, logprobs=2, ignore_eos=True) for n in (9, 40, 20)
    ]
    replayed, runner = llm.generate(prompts, params), llm._engine.runner
    assert len(replayed_steps) > 30 and {n for n in replayed_steps if n < LEAST_TOKENS} == {1, 2, 3}
    # One recording has served every batch and context. Eager, it is one call.
    [(recording, _)] = runner.replayer.recordings.values()
    assert (len(recording.programs) == 1) == enforce_eager
    runner.replayer = None
    assert llm.generate(prompts, params) == replayed


@pytest.mark.parametrize("threads", [1, 2, 7])
@pytest.mark.parametrize("quantization", [None, "int8", "int5"])
def test_a_full_batch_is_replayed_with_fused_ops(deep, quantization, threads):
    llm = eager(deep, quantization=quantization, threads=threads)
    prompts = [random_tokens(1 + length % 9) for length in range(64)]
    params = [
        SamplingParams(max_tokens=3 + i % 5, seed=i, top_k=5, presence_penalty=1) for i in range(64)
    ]
    replayed = [result.outputs for result in llm.generate(prompts, params)]
    assert llm._engine.runner.replayer.recordings
    llm._engine.runner.replayer = None
    assert [result.outputs for result in llm.generate(prompts, params)] == replayed


@pytest.mark.parametrize("model_type", ["qwen3", "qwen3_5_moe_text", "gpt_oss", "lfm3"])
def test_a_long_step_is_replayed_if_memory_allows(tmp_path, monkeypatch, model_type):
    llm = eager(write_tiny(tmp_path, model_type), enable_prefix_caching=False, threads=2)
    model, results = llm._engine.runner.model, []
    assert isinstance(model.stack, ReplayedStack)
    prompts = [random_tokens(length) for length in (150, 33, 290)]
    params = SamplingParams(max_tokens=3, seed=1, logprobs=2)
    counts, replay = [], Recording.replay
    monkeypatch.setattr(Recording, "replay", lambda *args: counts.append(args[1]) or replay(*args))
    llm._engine.budget_tuner.work_per_second = 1e9
    for most_bytes in (1 << 40, 1000):
        model.stack = ReplayedStack(model, most_bytes)
        results.append([result.outputs for result in llm.generate(prompts, params)])
        assert (max(counts) >= LEAST_TOKENS) == (most_bytes > 1000)
        counts.clear()
    assert results[0] == results[1]


def test_layers_that_pass_their_residual_on_are_not_replayed(deep, monkeypatch):
    def forward(self, x, residual, layout, rows=slice(None)):
        return self.mlp(self.input_layernorm(x))[rows], residual[rows]

    model, step = eager(deep)._engine.runner.model, flatten([Chunk([5] * 130, 0, range(5), 2)])
    monkeypatch.setattr(type(model.layers[0]), "forward", forward)
    with torch.inference_mode():
        model(*step)
    assert isinstance(model.stack, ReplayedStack) and not model.stack.recording


@pytest.mark.parametrize("tokens", [1, 2])
def test_a_kernel_that_refuses_a_replay_raises(deep, tokens):
    runner = eager(deep, max_model_len=32)._engine.runner
    job = Job(Chunk([1], 32, [0, 1], 1), Sampler(SamplingParams(), [], 0, 0), allowed=[None])
    with pytest.raises(ValueError, match="a position lies outside the table"):
        runner.run([job] * tokens)


@pytest.mark.parametrize("op", ["rms_norm", "rotary_embedding", "linear", "sampler"])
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
    [
        *((name, True) for name in LATE_CHANGES),
        pytest.param("item", False, marks=pytest.mark.long),
        ("in a wide batch", False),
    ],
)
def test_a_step_in_which_torch_computes_is_not_replayed(deep, monkeypatch, change, enforce_eager):
    real, late = Qwen3Attention.forward, LATE_CHANGES[change]
    monkeypatch.setattr(
        Qwen3Attention, "forward", lambda op, x, layout: late(real(op, x, layout), layout.positions)
    )
    llm = eager(deep, enforce_eager=enforce_eager, enable_prefix_caching=False)
    assert not replays(llm)


def test_kernels_that_depend_on_the_number_of_tokens_are_not_replayed(deep, monkeypatch):
    real = Qwen3Attention.forward

    def twice_if_wide(op, x, layout):
        return real(op, real(op, x, layout) if len(x) > 40 else x, layout)

    monkeypatch.setattr(Qwen3Attention, "forward", twice_if_wide)
    assert not replays(eager(deep))
