"""`corelm check`, `corelm chat` and `corelm bench`."""

import io
import json
import math
import re
import time

import pytest

from corelm import StartError
from corelm.model.prepared.cache import PreparedCache
from corelm.ops.activation import SiluAndMul
from corelm.ops.attention import PagedAttention
from corelm.ops.linear import Linear
from corelm.ops.norms import RMSNorm
from corelm.ops.rotary import RotaryEmbedding
from corelm.server.cli import bench, chat, check
from corelm.server.cli.workloads import Bench
from tests.checkpoints import edit_weights
from tests.faults import plant
from tests.servers import free_port


def run_check(capsys, folder, *flags):
    with pytest.raises(SystemExit) as ending:
        check.main([str(folder), "--enforce-eager", *flags])
    return ending.value.code, capsys.readouterr().out


def test_check_passes_a_sound_model(talking, capsys):
    code, output = run_check(capsys, talking)
    assert not code and output.count(" ok\n") == 11


@pytest.mark.parametrize(
    ("op", "where"),
    [
        (RMSNorm, "layers.0.self_attn.q_norm"),
        (RotaryEmbedding, "layers.0.self_attn.rotary_emb"),
        (PagedAttention, "layers.0.self_attn.attn"),
        (SiluAndMul, "layers.0.mlp.act_fn"),
    ],
)
def test_check_names_a_planted_fault_and_a_flag_that_works(tiny, capsys, monkeypatch, op, where):
    plant(monkeypatch, op)
    code, output = run_check(capsys, tiny)
    assert code and f"The first wrong op is {op.name}, at {where}." in output
    assert output.count("WRONG") == 2  # that op, and the logits
    flag, value = re.search(r"with: (\S+) '(.*)'", output).groups()
    assert json.loads(value) == {"custom_ops": [f"-{op.name}"]}
    assert not run_check(capsys, tiny, flag, value)[0]


def test_check_tells_what_quantization_costs(tiny, capsys):
    costs = []
    for flags in (["--kv-cache-dtype", "int8"], ["-q", "int8"], ["-q", "INT4"]):
        code, output = run_check(capsys, tiny, *flags)
        assert not code
        costs.append(float(re.search(r"costs a mean KL of (\S+) ", output)[1]))
    assert 0 < costs[0] < costs[1] < costs[2] / 10


def test_check_finds_a_fault_in_a_later_layer(tiny_copy, capsys, monkeypatch):
    edit_weights(tiny_copy, lambda w: w["model.layers.1.mlp.up_proj.weight"].mul_(1000))
    real = Linear.forward_cpu
    monkeypatch.setattr(Linear, "forward_cpu", lambda op, x: real(op, x.clamp(-500, 500)))
    assert "linear, at layers.1.mlp.down_proj" in run_check(capsys, tiny_copy)[1]


def test_check_tells_damaged_weights(tiny_copy, capsys):
    edit_weights(tiny_copy, lambda weights: weights["model.norm.weight"][3].fill_(math.nan))
    code, output = run_check(capsys, tiny_copy)
    assert code and "the weights are damaged" in output


def test_chat_keeps_a_conversation_and_its_text_stays_text(
    thinker, think, requests, capsys, monkeypatch
):
    think("<think>Hm.</think>Yes\x1b[2J.")
    monkeypatch.setattr("sys.stdin", io.StringIO("a\nb\n/new\nc\n"))
    chat.main(["--url", str(thinker.base_url), "--show-reasoning"])
    output = capsys.readouterr()
    assert output.out.count("Yes\ufffd[2J.\n") == output.err.count("Hm.\n") == 3
    assert "tokens/s" in output.err
    prompts = [thinker.prompt_text(r) for r in requests]
    assert [prompt.count("[user]") for prompt in prompts] == [1, 2, 1]


def test_chat_explains_failures(thinker):
    with pytest.raises(StartError, match="start `serve`"):
        chat.main(["--url", f"http://127.0.0.1:{free_port()}", "-q", "Hi"])
    with pytest.raises(StartError, match="temperature must be"):
        chat.main(["--url", str(thinker.base_url), "-q", "Hi", "--temperature", "9"])


def test_bench_prints_each_figure(tiny, capsys):
    bench.main([str(tiny), "--enforce-eager", "--context", "300", "--clients", "3"])
    output = capsys.readouterr().out
    assert all(float(speed) > 0 for speed in re.findall(r"([\d.]+) tokens/s", output))
    assert output.count("tokens/s") == 7 and "Decode after 300 tokens" in output


def test_bench_does_not_time_the_writing_of_the_cache(tiny, tmp_path, monkeypatch, capsys):
    write = PreparedCache._write_all
    monkeypatch.setattr(PreparedCache, "_write_all", lambda own: time.sleep(0.3) or write(own))
    monkeypatch.setattr(Bench, "run", lambda *_: [(f.name, "") for f in tmp_path.iterdir()])
    bench.main([str(tiny), "--enforce-eager", "--cache-dir", str(tmp_path)])
    assert ".weights.prepared" in capsys.readouterr().out


def test_bench_sweeps_the_threads(tiny, capsys):
    bench.main(
        [str(tiny), "--enforce-eager", "--clients", "2", "--threads", "3", "--sweep-threads"]
    )
    rows = re.findall(r"^\| (\d)(?: \| [\d.]+){5} \|$", capsys.readouterr().out, re.MULTILINE)
    assert rows == ["1", "2", "3"]
