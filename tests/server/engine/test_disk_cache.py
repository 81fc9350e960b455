"""The prefix cache on disk: a hit has a cold run's bits, and no fault of the folder shows."""

import errno
import os
import shutil
import signal
import threading
import time

import pytest

from corelm import LLM, SamplingParams
from corelm.configs.errors import StartError
from corelm.server.engine.disk import cache, folder, writer
from tests.checkpoints import TINY_BLOCK_BYTES, random_tokens, write_tiny
from tests.servers import command_server, open_request, wait_until

PARAMS = SamplingParams(seed=1, max_tokens=40, logprobs=2, ignore_eos=True)
PROMPT = random_tokens(500)
# A native op's last bits depend on a step's rows, and so on drafts, whose length follows the clock.
NATIVE = {"compilation_config": {"custom_ops": ["-paged_attention"]}, "prompt_lookup": False}
SMALL_STEPS = {"max_num_batched_tokens": 96, "max_num_seqs": 4}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    kinds = "qwen3", "gemma3_text", "qwen3_5_text"
    models = {kind: write_tiny(tmp_path_factory.mktemp(kind), kind) for kind in kinds}
    only_windows = write_tiny(tmp_path_factory.mktemp("mistral"), "mistral", sliding_window=70)
    return models | {"mistral": only_windows}


@pytest.fixture
def disk(tmp_path):
    return tmp_path / "prefixes"


@pytest.fixture
def run(disk):
    """Answers on a new engine. Returns the last answer, and how many tokens it found cached."""

    def run(model, *prompts, params=PARAMS, **settings):
        settings = {"prefix_cache_dir": str(disk)} | SMALL_STEPS | settings
        llm = LLM(model, enforce_eager=True, **settings)
        for prompt in prompts or [PROMPT]:
            [result] = llm.generate([prompt], params)
        if llm._engine.disk:
            llm._engine.disk.finish()
        return result.outputs[0], result.num_cached_tokens

    return run


def files(disk):
    """The whole ones, with the most valuable first. A writer may be about to rename another."""
    whole = (path for path in disk.glob("*.prefix") if path.stem != "unfinished")
    return sorted(whole, key=lambda path: -path.stat().st_mtime_ns)


@pytest.mark.parametrize("settings", [{}, {"kv_cache_dtype": "int8"}, NATIVE])
@pytest.mark.parametrize("kind", ["qwen3", "gemma3_text", "qwen3_5_text", "mistral"])
def test_a_hit_has_the_bits_of_a_cold_run(models, run, kind, settings):
    cold, cached = run(models[kind], **settings)
    assert cached == 0 and run(models[kind], **settings) == (cold, 480)
    next_turn = [*PROMPT, *cold.token_ids, 5, 6]
    turns = [PROMPT, next_turn] if settings == NATIVE else [next_turn]  # for the same steps
    expected, _ = run(models[kind], *turns, prefix_cache_dir=None, **settings)
    assert run(models[kind], next_turn, **settings) == (expected, 512)


@pytest.mark.parametrize(("kind", "shared"), [("gemma3_text", 288), ("qwen3_5_text", 256)])
def test_a_prompt_that_shares_only_a_beginning(models, run, monkeypatch, kind, shared):
    monkeypatch.setattr(cache, "SNAPSHOT_TOKENS", 128)
    other = PROMPT[:300] + random_tokens(50, 1)
    expected, _ = run(models[kind], other, prefix_cache_dir=None)
    run(models[kind])
    assert run(models[kind], other) == (expected, shared)
    assert run(models[kind], PROMPT[:300] + random_tokens(50, 2))[1] == 288


def test_only_the_same_bits_share_a_prefix(tiny, tiny_copy, run, tmp_path):
    run(tiny)
    assert run(tiny_copy, threads=1, max_model_len=600)[1] == 480
    changes = [{"kv_cache_dtype": "int8"}, {"quantization": "int8"}, NATIVE]
    changes += [{"isa": "portable"}, {"hf_overrides": {"rms_norm_eps": 0.1}}]
    assert [run(tiny, **change)[1] for change in changes] == [0] * len(changes)
    weights = bytearray((path := tiny_copy / "model.safetensors").read_bytes())
    weights[-2] ^= 1
    path.write_bytes(weights)
    assert run(tiny_copy)[1] == 0


@pytest.mark.parametrize("kind", ["qwen3", "gemma3_text", "qwen3_5_text"])
def test_damaged_files_are_computed_again_and_replaced(models, run, disk, kind):
    expected, _ = run(models[kind])
    first = files(disk)[0].read_bytes()
    for damage in (
        lambda data: data[:-1],
        lambda data: data + b"a",
        lambda data: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:],
        lambda data: first,  # another's
    ):
        for path in files(disk)[10:]:
            path.write_bytes(damage(path.read_bytes()))
        answer, cached = run(models[kind])
        assert answer == expected and cached < 480
        assert run(models[kind]) == (expected, 480)


def test_the_folder_is_private_and_bounded_and_keeps_beginnings(tiny, run, disk):
    run(tiny)
    assert {path.stat().st_mode & 0o77 for path in (disk, *disk.iterdir())} == {0}
    (disk / "notes.txt").write_text("mine")
    most = 20 * files(disk)[0].stat().st_size
    other = random_tokens(200, 1)
    run(tiny, other, prefix_cache_size=most)
    assert sum(path.stat().st_size for path in files(disk)) <= most
    assert run(tiny, other)[1] == 192 and 300 < run(tiny)[1] < 480
    assert (disk / "notes.txt").exists()


def test_a_full_disk_only_costs_time(tiny, run, disk, monkeypatch, caplog):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    expected, _ = run(tiny, prefix_cache_dir=None)
    monkeypatch.setattr(folder.Path, "replace", full)
    assert [run(tiny), run(tiny)] == [(expected, 0)] * 2
    assert caplog.text.count("No space left") == 2 and not files(disk)


def test_blocks_are_saved_though_memory_evicts_them_before_a_slow_disk(tiny, run, monkeypatch):
    prompts, may_write = [random_tokens(500, seed) for seed in range(3)], threading.Event()
    expected = [run(tiny, prompt, prefix_cache_dir=None)[0] for prompt in prompts]
    write, finish = folder.PrefixFolder.write, cache.DiskCache.finish
    monkeypatch.setattr(folder.PrefixFolder, "write", lambda *a: may_write.wait(30) and write(*a))
    monkeypatch.setattr(cache.DiskCache, "finish", lambda own: may_write.set() or finish(own))
    small = {"max_model_len": 576, "max_num_seqs": 1}
    run(tiny, *prompts, **small)
    assert [run(tiny, prompt, **small) for prompt in prompts] == [(own, 480) for own in expected]


@pytest.mark.parametrize("kind", ["qwen3", "gemma3_text", "qwen3_5_text"])
def test_a_crowded_engine_that_reads_in_slices(models, disk, monkeypatch, kind):
    monkeypatch.setattr(cache, "STEP_SECONDS", 0)
    monkeypatch.setattr(cache, "READS_PER_THREAD", 2)
    prompts = [PROMPT[: 60 * n] + random_tokens(90, n) for n in range(8)]

    def answers(**settings):
        llm = LLM(models[kind], enforce_eager=True, max_model_len=640, **SMALL_STEPS | settings)
        return [result.outputs for result in llm.generate(prompts, PARAMS)]

    expected = answers(enable_prefix_caching=False)
    for running in (1, 2, 2):
        assert answers(prefix_cache_dir=str(disk), max_num_seqs=running) == expected


def test_two_restores_that_do_not_fit_together_take_turns(tiny, run, disk, monkeypatch):
    prompts = [random_tokens(500, seed) for seed in range(2)]
    run(tiny, *prompts)
    monkeypatch.setattr(cache, "STEP_SECONDS", 0)
    monkeypatch.setattr(cache, "READS_PER_THREAD", 1)
    small = {"max_model_len": 576, "kv_cache_memory_bytes": 18 * TINY_BLOCK_BYTES, "threads": 1}
    engine = LLM(tiny, enforce_eager=True, prefix_cache_dir=str(disk), **small)._engine
    for prompt in prompts:
        engine.add(engine.validator.request([prompt], SamplingParams(max_tokens=1)))
    assert [event.cached_tokens for _ in range(50) for event in engine.step()] == [480, 480]


def test_replicas_share_a_folder_that_may_vanish(tiny, disk):
    first, second = (LLM(tiny, enforce_eager=True, prefix_cache_dir=str(disk)) for _ in range(2))
    shutil.rmtree(disk)
    [cold] = first.generate([PROMPT], PARAMS)
    first._engine.disk.finish()
    [warm] = second.generate([PROMPT], PARAMS)
    assert (warm.outputs, warm.num_cached_tokens) == (cold.outputs, 480)


def test_a_long_prefill_is_saved_while_it_runs(tiny, disk, monkeypatch):
    monkeypatch.setattr(writer, "MOST_DELAY_SECONDS", 0.05)
    engine = LLM(tiny, enforce_eager=True, prefix_cache_dir=str(disk), **SMALL_STEPS)._engine
    engine.add(engine.validator.request([PROMPT], PARAMS))
    while not files(disk):
        assert not engine.step()
        time.sleep(0.2)


def test_flags_that_cannot_work(tiny, disk):
    with pytest.raises(StartError, match="needs prefix caching"):
        LLM(tiny, prefix_cache_dir=str(disk), enable_prefix_caching=False)
    with pytest.raises(StartError, match="cannot use --prefix-cache-dir"):
        LLM(tiny, prefix_cache_dir=str(tiny / "config.json"))


def test_a_killed_server_keeps_what_it_had_saved_and_a_stopped_one_all(tiny, disk, tmp_path):
    words = "serve", tiny, "--enforce-eager", "--prefix-cache-dir", disk, "--api-key", "a", "b"
    body = {"prompt": PROMPT, "max_tokens": 9, "temperature": 0, "logprobs": 1}

    def ask(client, key, **changes):
        client.headers["authorization"] = f"Bearer {key}"
        reply = client.complete(**body | changes)
        return reply["choices"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    with command_server(tmp_path / "log", *words) as client:
        expected, _ = ask(client, "a")
        wait_until(lambda: len(files(disk)) == 15)
        with open_request(client):
            os.kill(client.process.pid, signal.SIGKILL)
    with command_server(tmp_path / "log", *words) as client:
        assert [ask(client, "a"), ask(client, "b")] == [(expected, 480), (expected, 0)]
        before = len(files(disk))
        ask(client, "a", prompt=random_tokens(1000, 1))
    assert len(files(disk)) >= before + 31


@pytest.mark.parametrize("size", [1, 4080, 4081, 70_000])
def test_a_direct_write_gives_the_same_file(tmp_path, size):
    files_in, content = folder.PrefixFolder(str(tmp_path), 1 << 20), os.urandom(size)
    files = []
    for direct in (False, True):
        files_in.write("a", memoryview(content), 7, direct)
        files.append((tmp_path / "a.prefix").read_bytes())
    assert files[0] == files[1] and files[1].endswith(content)
    assert files_in.read("a", memoryview(bytearray(size)))
