"""The real command's memory, under a limit and on the largest logits."""

import os
from concurrent.futures import ThreadPoolExecutor

from corelm.configs.machine import MIB
from tests.checkpoints import random_tokens, write_tiny
from tests.servers import command_server, memory_growth_mib, metric, resident_mib

LIMIT_MIB = 800
# As under a cgroup, where what the process already holds counts against the limit.
SITE = f"""
from corelm.configs.machine import Machine
Machine.free_memory = lambda m: {LIMIT_MIB * MIB} - m._field("proc/self/status", "RssAnon:") * 1024
"""
# A token takes 64 KiB of cache, and a row of logits is as long as Qwen3's.
SIZES = {"num_attention_heads": 32, "num_key_value_heads": 32, "head_dim": 256}
SIZES |= {"vocab_size": 151936, "max_position_embeddings": 4096}


def test_a_full_cache_and_scratch_stay_under_the_limit(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(SITE)
    words = "serve", write_tiny(tmp_path / "model", **SIZES), "--enforce-eager"
    env = os.environ | {"PYTHONPATH": str(tmp_path)}
    with (
        command_server(tmp_path / "log", *words, env=env) as client,
        ThreadPoolExecutor(48) as pool,
    ):
        assert "The context is cut from 4096" in (tmp_path / "log").read_text()

        def ask(seed):
            client.complete(prompt=random_tokens(60, seed), logprobs=5, ignore_eos=True)

        held = resident_mib(client.process.pid)
        growth = memory_growth_mib(client.process.pid, lambda: [*pool.map(ask, range(96))])
        assert metric(client, "num_preemptions_total") > 0
    assert held + growth < LIMIT_MIB


def test_prompt_logprobs_hold_few_rows_of_logits(tmp_path):
    folder = write_tiny(tmp_path / "model", vocab_size=151936, max_position_embeddings=4096)
    with command_server(tmp_path / "log", "serve", folder, "--enforce-eager") as client:
        body = {"prompt": random_tokens(4000), "echo": True, "logprobs": 1, "max_tokens": 1}
        # All rows at once would take 2,300 MiB.
        assert memory_growth_mib(client.process.pid, lambda: client.complete(**body)) < 128
