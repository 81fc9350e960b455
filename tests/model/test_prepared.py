"""The cache of prepared weights gives the bits of a cold start, or is not used."""

import logging
import os
import resource
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch

from corelm import SamplingParams
from corelm.configs.engine import EngineConfig
from corelm.model import restore
from corelm.model.prepared import cache, folder
from corelm.model.prepared.cache import PreparedCache
from corelm.model.prepared.folder import cache_folder
from corelm.model.sources.files import file_stamps
from corelm.ops.norms import RMSNorm
from corelm.ops.runtime import memory
from corelm.server.cli.main import main
from tests.checkpoints import eager, edit_json, edit_weights, essence, random_tokens, write_tiny
from tests.faults import plant

VERSION_1 = Path(__file__).with_name("load") / "version1"
PARAMS = SamplingParams(seed=1, max_tokens=4, logprobs=2, prompt_logprobs=1, ignore_eos=True)


@pytest.fixture
def kept(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def start(kept, monkeypatch):
    """Returns a model's answer, and whether any weights were loaded from its own files."""
    loads, load = [], restore.load_model
    monkeypatch.setattr(restore, "load_model", lambda *args: loads.append(1) or load(*args))

    def run(model, **settings):
        loads.clear()
        llm = eager(model, **{"cache_dir": kept} | settings)
        answer = essence(llm.generate([random_tokens(40), "Hello"], PARAMS))
        llm._engine.prepared.finish()
        return answer, bool(loads)

    return run


def file_of(kept, item):
    [path] = kept.glob(f"*.{item}.prepared")
    return path


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("qwen3", {}),
        ("qwen3", {"dtype": "float32", "compilation_config": {"custom_ops": ["-linear"]}}),
        ("qwen3", {"speculative_config": {"quantization": "int4"}}),
        ("granite", {"quantization": "int8", "kv_cache_dtype": "int8"}),
        ("gemma3_text", {"quantization": "int4"}),
        ("qwen3_5_moe_text", {"quantization": "int5", "kv_cache_dtype": "int8"}),
        ("qwen3_moe", {"compilation_config": {"custom_ops": ["-experts", "-vocab_head"]}}),
        (None, {"kv_cache_dtype": "int8"}),
    ],
)
def test_a_warm_start_has_the_bits_of_one_without_a_cache(tmp_path, start, model_type, settings):
    model = write_tiny(tmp_path / "model", model_type) if model_type else VERSION_1
    expected, _ = start(model, cache_dir="none", **settings)
    assert start(model, max_model_len=48, **settings) == (expected, True)
    if "compilation_config" in settings:  # a native op's last bits depend on the thread count
        expected, _ = start(model, cache_dir="none", threads=1, **settings)
    assert start(model, threads=1, **settings) == (expected, False)


def test_weights_are_placed_again_on_several_numa_nodes(tiny, start, monkeypatch):
    expected, _ = start(tiny, quantization="int8")
    monkeypatch.setattr("corelm.ops.runtime.threads.memory", type("Unused", (), {}))
    monkeypatch.setattr(memory, "numa_nodes", 2)
    assert start(tiny, quantization="int8") == (expected, False)


def overwrite_in_place(model):
    """With the same size, inode and time of modification."""
    path = model / "model.safetensors"
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(-2000, os.SEEK_END)
        file.write(bytes(2000))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


CHANGES = {
    "in place": overwrite_in_place,
    "weights": lambda m: edit_weights(m, lambda w: w["model.norm.weight"].mul_(2)),
    "config": lambda m: edit_json(m / "config.json", rms_norm_eps=0.5),
    "tokenizer": lambda m: edit_json(m / "tokenizer.json", normalizer={"type": "Lowercase"}),
}


@pytest.mark.parametrize("change", CHANGES)
def test_changed_files_are_read_again(tiny_copy, start, kept, change):
    old, _ = start(tiny_copy)
    files = sorted(kept.iterdir())
    CHANGES[change](tiny_copy)
    new, _ = start(tiny_copy)
    assert old != new == start(tiny_copy, cache_dir="none")[0]
    assert start(tiny_copy) == (new, False) and sorted(kept.iterdir()) == files


@pytest.mark.parametrize(
    "settings",
    [
        {"quantization": "int8"},
        {"dtype": "float32"},
        {"kv_cache_dtype": "int8"},
        {"isa": "portable"},
        {"hf_overrides": {"rms_norm_eps": 0.5}},
    ],
    ids=str,
)
def test_the_key_alone_tells_flags_apart(tiny, start, monkeypatch, settings):
    monkeypatch.setattr(cache, "NAMING_FLAGS", ())
    start(tiny)
    assert start(tiny, **settings) == start(tiny, cache_dir="none", **settings)


def test_other_code_prepares_its_own(tiny, start, tmp_path, monkeypatch):
    source = tmp_path / "corelm/ops/formats/plain.py"
    source.parent.mkdir(parents=True)
    monkeypatch.setattr("corelm.__path__", [*sys.modules["corelm"].__path__, source.parents[2]])
    monkeypatch.setattr(cache, "code_version", cache.code_version.__wrapped__)
    for text, is_cold in (("a", True), ("a", False), ("b", True)):
        source.write_text(text)
        assert start(tiny)[1] == is_cold


@pytest.mark.parametrize("item", ["weights", "config", "tokenizer", "check"])
def test_a_damaged_file_is_made_again(tiny, start, kept, item):
    expected, _ = start(tiny)
    path, size = file_of(kept, item), file_of(kept, item).stat().st_size
    for at in (3, 17, 40, size // 2, size - 1):
        whole = path.read_bytes()
        for damaged in (whole[:at], whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]):
            path.write_bytes(damaged)
            assert cache._read(path, None) is None or whole[at:] == bytes(size - at)
        path.write_bytes(whole)
    path.write_bytes(damaged)
    assert start(tiny) == (expected, item == "weights")
    assert cache._read(path, None)


@pytest.mark.skipif(os.geteuid(), reason="only root can give a file away")
def test_another_users_file_is_not_loaded(tiny, start, kept):
    start(tiny)
    assert {path.stat().st_mode & 0o777 for path in kept.glob("*.prepared")} == {0o600}
    os.chown(file_of(kept, "weights"), 1234, 1234)
    assert start(tiny)[1]


def test_kernels_are_checked_on_each_machine(tiny, start, monkeypatch, caplog):
    start(tiny)
    plant(monkeypatch, RMSNorm)
    monkeypatch.setattr("corelm.model.restore.boot_id", lambda: "another")
    for _ in range(2):  # and a failure is not remembered
        caplog.clear()
        start(tiny)
        assert "WRONG KERNEL: rms_norm" in caplog.text


def test_a_folder_that_cannot_be_written_only_costs_time(tiny, start, kept, caplog):
    caplog.set_level(logging.INFO, "corelm")
    expected, _ = start(tiny, cache_dir="none")
    assert start(tiny, cache_dir=tiny / "config.json") == (expected, True)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))  # stands in for a full disk
    try:
        assert start(tiny) == (expected, True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "weights.prepared is not saved" in caplog.text
    assert not (kept / folder.UNFINISHED).exists()
    (kept / folder.UNFINISHED).write_text("left by a writer that was killed")
    assert [start(tiny) for _ in range(2)] == [(expected, True), (expected, False)]
    assert not (kept / folder.UNFINISHED).exists()


def store(kept, name, megabytes=1.0, must_wait=bool):
    prepared = PreparedCache(EngineConfig(model=name, cache_dir=kept, cache_size=3_500_000))
    prepared.keep("weights", torch.full([int(megabytes * 1e6)], ord(name), dtype=torch.uint8))
    prepared.save(must_wait)
    return prepared


def test_the_least_recently_used_make_room(kept):
    kept.mkdir()
    (own := kept / "notes.txt").write_bytes(bytes(5_000_000))
    entries = {}
    for name in "abcdE":
        entries[name] = store(kept, name, 4 if name == "E" else 1)
        entries[name].finish()
        threading.Event().wait(0.02)  # a tick of the file system's clock
        entries["a"].recall("weights")
    assert [name for name, e in entries.items() if e.recall("weights") is not None] == [*"acd"]
    assert own.exists()


def test_writers_at_once_leave_whole_files(kept):
    writers = [(name, store(kept, name)) for name in "aabba"]
    for _, prepared in writers:
        prepared.finish()
    assert all(p.recall("weights").unique().tolist() == [ord(name)] for name, p in writers)


def test_a_writer_that_keeps_the_lock_is_awaited_once(kept, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "corelm")
    monkeypatch.setattr(folder, "LOCK_SECONDS", 0.05)
    prepared = PreparedCache(EngineConfig(model="a", cache_dir=kept))
    for item in ("weights", "config", "check"):
        prepared.keep(item, item)
    with folder.new_file(kept / "other.prepared", 0, 1):
        prepared.save(bool)
        prepared.finish()
    assert caplog.text.count("is not saved") == 1 and not prepared._unsaved


def test_nothing_is_written_while_the_first_answer_is_due(kept):
    is_due = [True]
    prepared = store(kept, "a", must_wait=lambda: is_due)
    prepared._writer.join(0.3)
    assert not kept.exists()
    is_due.clear()
    prepared._writer.join()
    assert prepared.recall("weights") is not None


def test_weights_that_were_read_ahead_are_not_counted_twice(tiny, start, kept):
    start(tiny)
    prepared = PreparedCache(EngineConfig(model=str(tiny), cache_dir=kept, enforce_eager=True))
    size = file_of(kept, "weights").stat().st_size
    prepared.read_ahead()._ahead.result()
    assert 0.9 * size < prepared.bytes_read_ahead() < size


def test_a_warm_start_needs_no_transformers_and_no_compiler(tiny, start, kept):
    expected, _ = start(tiny, enforce_eager=False)
    assert start(tiny, enforce_eager=False, max_model_len=100) == (expected, False)
    program = f"""import sys, corelm
corelm.LLM({str(tiny)!r}, cache_dir={str(kept)!r}).generate("Hi")
assert not {{"transformers", "huggingface_hub", "torch._dynamo"}} & sys.modules.keys()"""
    subprocess.run([sys.executable, "-c", program], check=True, env=os.environ | {"PATH": ""})


def test_the_command_lists_and_clears(tiny, tmp_path, start, kept, capsys, monkeypatch):
    other = shutil.copytree(tiny, tmp_path / "other")
    start(tiny, quantization="int8"), start(other)
    (own := kept / "notes.txt").touch()

    def printed(*words):
        main(["cache", *words, "--cache-dir", str(kept)])
        return capsys.readouterr().out

    assert f"{tiny} quantization=int8" in printed() and str(other) in printed("list")
    monkeypatch.chdir(tmp_path)
    assert str(other) in printed("list", "othe") and str(tiny) not in printed("list", "./other")
    assert "Deleted" in printed("clear", "./other/")
    assert str(other) not in printed() and not start(tiny, quantization="int8")[1]
    printed("clear")
    assert own.exists() and not [*kept.glob("*.prepared")]


def test_files_with_fixed_times_are_told_apart(tiny_copy):
    [before] = file_stamps([path := tiny_copy / "model.safetensors"])
    overwrite_in_place(tiny_copy)
    assert before[-1] != file_stamps([path])[0][-1]


def test_without_a_home_there_is_no_cache():
    assert cache_folder("~no-such-user/cache") is None
