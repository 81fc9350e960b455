"""A head changes no bit of an answer, and its own outputs are those of the published definition."""

import shutil
from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.train_head import PlainHead
from corelm import SamplingParams, StartError
from corelm.model.drafters import load
from corelm.server.engine.speculation.head_drafter import HeadDrafter
from tests.checkpoints import (
    eager,
    edit_json,
    edit_weights,
    essence,
    quantize_to,
    random_tokens,
    write_tiny,
)
from tests.model.sources import test_prequantized
from tests.model.sources.test_adapter import Adapter
from tests.server.engine.test_speculation import (
    CASES,
    FEW,
    PROMPTS,
    drafted_and_right,
    fixed_costs,  # noqa: F401
    guessing_llm,
    two_turns,
)

MTP = {"method": "mtp"}
PLAIN = {"prompt_lookup": False}
TWO_TOKENS = SamplingParams(max_tokens=50, seed=1, allowed_token_ids=FEW[:2])


def with_head(folder, model_type="qwen3_5_text", **options):
    write_tiny(folder, model_type, **options)
    head = PlainHead(AutoConfig.from_pretrained(folder))
    for weight in head.parameters():  # experts start uninitialized
        weight.data = 0.2 * torch.randn_like(weight)
    edit_weights(folder, lambda weights: weights.update(head.tensors()))
    return folder


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return with_head(tmp_path_factory.mktemp("dense"))


def turns(llm):
    """With two tokens and much noise, a random head is often right, so it is never dropped."""
    return two_turns(llm, allowed_token_ids=FEW[:2], temperature=2)


def head_of(llm):
    return llm._engine.speculator._head


@contextmanager
def recorded_guesses():
    """For each guess: the known tokens, the guesses before it, and its job."""
    seen, make = [], HeadDrafter._job

    def job(drafter, attempt, takes_hint):
        made = make(drafter, attempt, takes_hint)
        seen.append(([*attempt.sequence.tokens], [*attempt.draft], made))
        return made

    with patch.object(HeadDrafter, "_job", job):
        yield seen


@torch.inference_mode()
def head_error(folder, llm, prompts):
    """The largest, of the head's normed output, over a share of its guesses."""
    with recorded_guesses() as seen:
        llm.generate(prompts, TWO_TOKENS)
    model = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, experts_implementation="eager"
    ).model
    head, stored = PlainHead(AutoConfig.from_pretrained(folder)), folder / "model.safetensors"
    head.load_state_dict({n[4:]: w for n, w in load_file(stored).items() if n.startswith("mtp.")})
    errors = []
    assert any(guesses for _, guesses, _ in seen)
    for tokens, guesses, job in seen[:: 1 + len(seen) // 12] + [s for s in seen if s[1]][:3]:
        states = model(torch.tensor([tokens[:-1]])).last_hidden_state
        for count in range(len(guesses) + 1):
            embeddings = model.embed_tokens(torch.tensor([tokens[1:] + guesses[:count]]))
            states = torch.cat([states, head(embeddings, states)[:, -1:]], dim=1)
        errors.append((states[0, -1] - torch.from_numpy(job.hidden[0])).abs().max())
    return max(errors)


@pytest.mark.parametrize("model_type", ["qwen3_5_text", "qwen3_5_moe_text"])
def test_outputs_match_the_definition_cold_cached_and_from_disk(tmp_path, model_type):
    folder = with_head(tmp_path / "model", model_type)
    settings = {"dtype": "float32", "prefix_cache_dir": str(tmp_path / "prefixes")}
    llm = guessing_llm(folder, MTP, max_num_batched_tokens=50, max_num_seqs=4, **settings)
    assert head_of(llm).runner.replayer
    assert head_error(folder, llm, PROMPTS) < 1e-3
    assert head_error(folder, llm, PROMPTS[2:]) < 1e-3
    llm._engine.disk.finish()
    restarted = guessing_llm(folder, MTP, **settings)
    assert head_error(folder, restarted, PROMPTS[2:]) < 1e-3
    totals = {
        s.name: s.value for m in restarted._engine.metrics.registry.collect() for s in m.samples
    }
    assert totals["vllm:prefix_cache_hits_total"] > 200


def test_outputs_match_after_preemption_and_beside_prompt_lookup(dense):
    llm = eager(dense, dtype="float32", max_model_len=128, kv_cache_memory_bytes=400_000)
    assert head_error(dense, llm, [random_tokens(60, seed) for seed in range(4)]) < 1e-3
    assert llm._engine.scheduler.preemptions and len(llm._engine.speculator.drafters) == 2


def test_outputs_match_with_native_ops(dense):
    native = {"custom_ops": ["none", "-paged_attention", "-vocab_head"]}
    llm = guessing_llm(dense, MTP, dtype="float32", compilation_config=native)
    assert head_error(dense, llm, PROMPTS[1:2]) < 1e-3


def test_a_quantized_head_stays_close(dense):
    llm = guessing_llm(dense, MTP | {"quantization": "int8"}, dtype="float32")
    assert 1e-3 < head_error(dense, llm, PROMPTS[1:2]) < 0.2


def test_same_bits_as_without(dense):
    plain, guessing = eager(dense, **PLAIN), guessing_llm(dense, MTP)
    for case in CASES.values():
        params = SamplingParams(max_tokens=60, seed=3, **case)
        expected = essence(plain.generate(PROMPTS, params))
        assert essence(guessing.generate(PROMPTS, params)) == expected
    drafted, right = drafted_and_right(guessing._engine)
    assert drafted > right > 0


@pytest.mark.parametrize(
    ("config", "settings"),
    [
        (None, {"quantization": "int4", "kv_cache_dtype": "int8"}),
        ({"method": "qwen3_next_mtp", "quantization": "int4"}, {}),
        pytest.param(None, {"enforce_eager": False}, marks=pytest.mark.long),
    ],
    ids=str,
)
def test_same_bits_under_other_settings_and_from_prepared_weights(
    dense, tmp_path, monkeypatch, config, settings
):
    expected, outputs = turns(eager(dense, **PLAIN, **settings)), []
    for _ in ("cold", "warm"):
        llm = guessing_llm(dense, config, cache_dir=str(tmp_path), **settings)
        with recorded_guesses() as seen:
            assert turns(llm) == expected
        assert drafted_and_right(llm._engine)[1] > 0
        outputs.append((seen[0][2].hidden.tolist(), seen[0][2].scores))
        llm._engine.prepared.finish()
        monkeypatch.setattr(load, "Loader", None)
    assert outputs[0] == outputs[1]


def test_a_head_that_repeats_the_model_draws_with_its_noise(tmp_path):
    """With a vocabulary head of zeros, only the noise and the penalties choose a token."""
    folder = with_head(tmp_path)
    edit_weights(folder, lambda weights: weights["lm_head.weight"].zero_())
    llm = guessing_llm(folder, MTP)
    llm.generate(PROMPTS, SamplingParams(max_tokens=60, presence_penalty=1, ignore_eos=True))
    drafted, right = drafted_and_right(llm._engine)
    assert drafted == right > 100


def test_it_is_on_by_default_and_in_the_memory_plan(dense):
    choices = {}, {"speculative_config": {"method": "ngram"}}, {"speculative_config": MTP} | PLAIN
    on, off, alone = (eager(dense, kv_cache_memory_bytes=1 << 21, **c) for c in choices)
    assert [bool(head_of(llm)) for llm in (on, off, alone)] == [True, False, True]
    held = sum(op.cache.nbytes for op in on._engine.runner.model.walk() if op.cache_spec)
    assert held <= 1 << 21 and on._engine.scheduler.pool.size < off._engine.scheduler.pool.size


def test_a_named_head_serves_another_family_and_a_stored_model(dense, tiny, tmp_path):
    alone = shutil.copytree(dense, tmp_path / "head")
    tensors = load_file(dense / "model.safetensors")
    save_file({n: w for n, w in tensors.items() if "mtp." in n}, alone / "model.safetensors")
    quantize_to(dense, stored := tmp_path / "stored")
    assert not head_of(eager(stored))
    for folder, head in ((tiny, alone), (stored, dense)):
        llm = guessing_llm(folder, MTP | {"model": str(head)})
        assert turns(llm) == turns(eager(folder, **PLAIN))
        assert drafted_and_right(llm._engine)[1] > 0


@pytest.mark.parametrize(
    ("spoil", "settings", "message"),
    [
        (
            lambda f: edit_weights(f, lambda w: w.pop("mtp.fc.weight")),
            {},
            "lacks the tensor mtp.fc",
        ),
        (lambda f: edit_json(f / "config.json", mtp_num_hidden_layers=2), {}, "layers 2"),
        (str, {"pooler_config": {}}, "embeds or reranks"),
    ],
)
def test_an_unusable_head_stops_a_start_only_if_it_was_asked_for(
    dense, tmp_path, caplog, spoil, settings, message
):
    spoil(folder := shutil.copytree(dense, tmp_path / "copy"))
    assert not head_of(eager(folder, **settings)) and message in caplog.text
    with pytest.raises(StartError, match=f"--speculative-config: .*{message}"):
        eager(folder, speculative_config=MTP, **settings)


def test_a_missing_or_foreign_head_is_refused(dense, tiny, tmp_path):
    for config in (MTP, MTP | {"model": str(tiny)}):
        with pytest.raises(StartError, match="has no multi-token head"):
            eager(tiny, speculative_config=config)
    with pytest.raises(StartError, match="trained for it"):
        eager(write_tiny(tmp_path, hidden_size=64), speculative_config=MTP | {"model": str(dense)})


def test_a_head_is_found_in_a_quantized_checkpoint_and_under_an_adapter(
    dense, tmp_path, monkeypatch
):
    monkeypatch.setattr(test_prequantized, "write_tiny", with_head)
    quantized, _ = test_prequantized.write(tmp_path, "packed, Qwen3.5")
    adapter = Adapter(dense, tmp_path).lora("model.layers.0.mlp.up_proj").save()
    for folder in (quantized, adapter):
        llm = guessing_llm(folder, None)
        assert head_of(llm) and turns(llm) == turns(eager(folder, **PLAIN))
        assert drafted_and_right(llm._engine)[1] > 0
