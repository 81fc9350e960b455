"""How the cache, the context and the threads fit the machine."""

import mmap
import os
from pathlib import Path

import pytest
import torch

from corelm import StartError
from corelm.configs.engine import EngineConfig
from corelm.configs.machine import MIB, Machine
from corelm.model.load.memory import Footprint, plan_cache
from corelm.model.run.batch import Chunk, flatten
from corelm.server.cli.main import main
from tests.checkpoints import (
    eager,
    write_tiny,
)
from tests.servers import memory_growth_mib

QWEN3 = Footprint(weights=1_192_099_840, scratch=384 * MIB, block=32 * 114688, state=0)


def plan(free_mib, sizes=QWEN3, **settings):
    return plan_cache(EngineConfig(model="", **settings), 40960, sizes, free_mib * MIB)


@pytest.mark.parametrize("model_type", ["qwen3", "qwen3_5_text"])
@pytest.mark.parametrize("dtype", ["auto", "int8"])
def test_the_cache_and_the_states_keep_to_their_budget(tmp_path, model_type, dtype):
    llm = eager(write_tiny(tmp_path, model_type), kv_cache_memory_bytes=MIB, kv_cache_dtype=dtype)
    held = sum(op.cache.nbytes for op in llm._engine.runner.model.walk() if op.cache_spec)
    assert 0.97 * MIB < held <= MIB


def test_states_leave_room_for_the_context_that_was_asked_for():
    sizes = QWEN3._replace(state=20 * MIB)
    assert plan(3000, sizes).slots > plan(3000, sizes, max_model_len=12000).slots == 2
    assert plan(3000, sizes, max_model_len=12000).spare_bytes >= 0


def test_defaults_fit_a_4_gb_machine():
    cache = plan(3000)
    assert 4096 < cache.max_len == cache.blocks * 32 < 8192


def test_a_length_that_cannot_fit_names_one_that_can():
    with pytest.raises(StartError, match=r"use \d+ or less") as caught:
        plan(3000, max_model_len=40960)
    fits = int(str(caught.value).split("use ")[1].split()[0])
    assert plan(3000, max_model_len=fits).max_len == fits


@pytest.mark.parametrize(
    ("free_mib", "settings", "named"),
    [
        (1000, {}, "allow 745 MiB more"),
        (30000, {"max_model_len": 50000}, "40960"),
        (3000, {"kv_cache_memory_bytes": 4 << 30}, "--kv-cache-memory-bytes"),
        (3000, {"kv_cache_memory_bytes": 4}, "one block"),
    ],
)
def test_what_cannot_fit_is_refused(free_mib, settings, named):
    with pytest.raises(StartError, match=named):
        plan(free_mib, **settings)


def test_the_cache_takes_memory_only_when_used(tiny):
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE

    before = resident()
    llm = eager(tiny, kv_cache_memory_bytes=512 * MIB)
    llm.generate("Hi")
    assert resident() - before < 64 * MIB


@pytest.mark.parametrize(("given", "threads"), [(None, 3), (1, 1)])
def test_what_was_chosen_is_used_and_logged(tiny, monkeypatch, caplog, given, threads):
    monkeypatch.setattr(Machine, "threads", lambda _: 3)
    monkeypatch.setattr(Machine, "free_memory", lambda _: 385 * MIB)
    caplog.set_level("INFO", "corelm")
    engine = eager(tiny, threads=given)._engine
    tokens = engine.scheduler.pool.size * 32
    assert f"Threads: {threads}." in caplog.text and torch.get_num_threads() == threads
    assert f"Context: {tokens} tokens. KV cache: {tokens} tokens" in caplog.text and tokens < 1024
    assert f"cut from 1024 to {tokens}" in caplog.text


def test_a_check_that_cannot_fit_is_refused(tiny, monkeypatch):
    monkeypatch.setattr(Machine, "free_memory", lambda _: 384 * MIB + 200_000)
    monkeypatch.setattr("corelm.model.load.memory.logits_bytes", lambda _: 0)  # as serving fits
    with pytest.raises(SystemExit, match="in float32: allow 1 MiB more"):
        main(["check", str(tiny), "--enforce-eager"])


def test_the_plan_leaves_room_for_a_full_step_of_wide_layers(tmp_path, monkeypatch):
    folder = write_tiny(tmp_path, intermediate_size=12288 * 2, max_position_embeddings=4096)
    monkeypatch.setattr(Machine, "free_memory", lambda _: 2048 * MIB)
    llm = eager(folder, max_num_batched_tokens=2048, kv_cache_memory_bytes=8 * MIB)
    blocks, planned_mib = range(2048 // 32), 2048 - llm._engine.spare_bytes / MIB
    step = flatten([Chunk([1] * 2048, 0, blocks, 1)])
    assert (
        384 < memory_growth_mib(os.getpid(), lambda: llm._engine.runner.model(*step)) < planned_mib
    )
