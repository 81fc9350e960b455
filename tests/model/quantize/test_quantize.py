"""`corelm quantize`, and serving what it writes."""

import json
import math
import re
import shutil
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from corelm import SamplingParams, StartError
from corelm.configs.engine import EngineConfig
from corelm.configs.machine import Machine
from corelm.model.load.loader import load_sample
from corelm.model.load.memory import FIXED_SCRATCH_BYTES
from corelm.model.load.plan import plan_model
from corelm.model.quantize import convert, divergence, widths, writer
from corelm.server.cli import quantize
from corelm.server.engine import calibration_text
from tests.checkpoints import (
    assert_calibration_pays,
    eager,
    edit_weights,
    essence,
    passes_check,
    quantize_to,
    random_tokens,
    replays,
    write_tiny,
)
from tests.oracle import our_logprobs, transformers_logprobs

TEXT = "".join(f"Line {number} has the square {number**2}.\n" for number in range(400))


def run(source, target, *flags):
    quantize.main([str(source), "-o", str(target), "--tokens", "1K", *map(str, flags)])
    return target


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("qwen3", {"tie_word_embeddings": True}),
        ("qwen2", {"dtype": torch.float16, "shard": "20KB"}),
        ("llama", {"attention_bias": True, "mlp_bias": True, "intermediate_size": 300}),
        ("qwen3_5_text", {"spread": 0.1}),
    ],
)
def test_each_family_is_written_served_and_checked(tmp_path, capsys, caplog, model_type, options):
    source, errors, printed = write_tiny(tmp_path / "source", model_type, **options), [], []
    windows = [random_tokens(200)]
    reference = transformers_logprobs(source, windows, torch.float32)
    for setting in ("int5", "int4"):
        printed.append(quantize_to(source, folder := tmp_path / setting, "-q", setting))
        llm = eager(folder, kv_cache_dtype="int8")
        errors.append((our_logprobs(llm, windows) - reference).abs().mean())
    instant = (our_logprobs(eager(source, quantization="int4"), windows) - reference).abs().mean()
    assert errors[0] < errors[1] < 1.5 * instant and 0 < printed[0] < printed[1]
    assert replays(llm) and "WRONG" not in caplog.text
    assert passes_check(folder)
    report = capsys.readouterr().out
    assert float(re.search(r"from transformers\) +(\S+)", report)[1]) < printed[1] / 5
    assert_calibration_pays(source, printed[1], tmp_path / "nearest")


def wide_matrices(folder, part):
    names = [name.split(".") for name in load_file(folder / "model.safetensors")]
    return {(int(name[2]), name[4]) for name in names if name[-1] == part}


@pytest.mark.parametrize(
    ("setting", "part", "layer"), [("int4", "fifth_bits", 0), ("int5", "bytes", 2)]
)
def test_more_bits_go_where_rounding_costs_most(tmp_path, setting, part, layer):
    def mute_the_others(weights):
        for index in {0, 1, 2} - {layer}:
            weights[f"model.layers.{index}.self_attn.o_proj.weight"] *= 0.01
            weights[f"model.layers.{index}.mlp.down_proj.weight"] *= 0.01

    edit_weights(source := write_tiny(tmp_path / "source", num_hidden_layers=3), mute_the_others)
    folder = run(source, tmp_path / "out", "-q", setting)
    weights = load_file(source / "model.safetensors")
    sizes = {tuple(n.split(".")[2:5:2]): w.numel() for n, w in weights.items() if "_proj" in n}
    wide = {matrix: sizes[str(matrix[0]), matrix[1]] for matrix in wide_matrices(folder, part)}
    room = widths.WIDTHS[int(setting[-1])].wide_share * sum(sizes.values())
    assert room / 2 < sum(size for (index, _), size in wide.items() if index == layer)
    assert sum(wide.values()) <= room and passes_check(folder)


def test_a_cost_includes_what_reaches_later_layers_through_a_shared_cache(tmp_path, monkeypatch):
    costs, kinds = {}, ["sliding_attention", "full_attention"] * 5

    def measure(*args):
        for factor in (1, widths.MAGNIFIED):
            monkeypatch.setattr(widths, "MAGNIFIED", factor)
            found = widths.rounding_costs(*args)
            costs[factor > 1] = found["layers.3.self_attn.qkv_proj"]
        return found

    options = {"num_hidden_layers": 10, "layer_types": kinds, "num_kv_shared_layers": 6}
    source = write_tiny(tmp_path / "source", "gemma4_text", spread=0.1, **options)
    monkeypatch.setattr(convert, "rounding_costs", measure)
    run(source, tmp_path / "out", "--dtype", "float32")
    assert costs[True] == pytest.approx(costs[False], rel=0.2)


def test_fewer_tokens_are_advised_only_where_they_help(tiny, monkeypatch):
    plan = plan_model(EngineConfig(model=str(tiny)))
    for spare, ending in (1 << 22, "lower --tokens$"), (0, "more memory$"):
        monkeypatch.setattr(Machine, "free_memory", lambda _, s=spare: FIXED_SCRATCH_BYTES + s)
        with pytest.raises(StartError, match=ending):
            convert.require_memory(plan, 1 << 20)


def test_the_result_is_measured_without_memory_for_all_of_it(tiny, tmp_path, monkeypatch):
    def finish(*args, original=writer.CheckpointWriter.finish):
        original(*args)
        monkeypatch.setattr(Machine, "free_memory", lambda _: 0)

    monkeypatch.setattr(writer.CheckpointWriter, "finish", finish)
    assert 0 < quantize_to(tiny, tmp_path / "out") < 1


def test_widths_go_by_the_cost_for_each_weight_and_fill_the_room():
    sizes, costs = {"a": 4, "b": 1, "c": 3, "d": 2}, {"a": 8, "b": 3, "c": 7.5, "d": 1}
    ops = [SimpleNamespace(path=path, inputs=size, outputs=1) for path, size in sizes.items()]
    assert widths.choose_wide(ops, costs, 0.6) == {"b", "c", "d"}


@pytest.mark.parametrize("setting", ["int4", "int5"])
def test_layers_that_differ_only_in_their_bits_are_each_checked_and_compiled(
    tmp_path, monkeypatch, setting
):
    monkeypatch.setattr(convert, "choose_wide", lambda *_: {"layers.4.mlp.down_proj"})
    source = write_tiny(tmp_path / "source", num_hidden_layers=5)
    folder = run(source, tmp_path / setting, "-q", setting)
    plan = plan_model(EngineConfig(model=str(folder)))
    assert [layer.path for layer in load_sample(plan, 100).layers] == ["layers.0", "layers.4"]
    llm, greedy = eager(folder, enforce_eager=False), SamplingParams(temperature=0, max_tokens=3)
    llm.generate([random_tokens(length) for length in (1, 40)], greedy)
    assert replays(llm)


@pytest.fixture(scope="module")
def quantized(tiny, tmp_path_factory):
    return run(tiny, tmp_path_factory.mktemp("quantized"))


def test_same_bits_in_any_batch_and_on_any_threads(quantized):
    prompts = [random_tokens(length) for length in (1, 40, 200)]
    params = SamplingParams(max_tokens=20, seed=1, logprobs=2, prompt_logprobs=1)
    solo = eager(quantized, max_num_seqs=1, threads=1, max_num_batched_tokens=7)
    assert essence(eager(quantized).generate(prompts, params)) == essence(
        solo.generate(prompts, params)
    )


@pytest.mark.parametrize(("tokens", "held"), [(2048, 1), (16384, 8), (28672, 8), (1 << 20, 8)])
def test_few_texts_are_held_out_and_none_of_them_calibrates(tokens, held):
    texts = [[index] for index in range(calibration_text._text_count(tokens, 256))]
    calibration, held_out = calibration_text.split_texts(texts)
    assert len(held_out) == held and sorted(calibration + held_out) == texts
    assert len(calibration) == tokens // 256


def test_the_calibration_text_can_be_kept(tiny, tmp_path):
    (tmp_path / "text").write_text(TEXT)
    run(tiny, tmp_path / "out", "--text", tmp_path / "text", "--save-text", tmp_path / "kept")
    assert (tmp_path / "kept").read_text().count("has the square") > 20
    with pytest.raises(StartError, match="a new file"):
        run(tiny, tmp_path / "again", "--text", tmp_path / "text", "--save-text", tmp_path / "text")


def test_few_tokens_are_taken_from_a_long_text(tiny, tmp_path):
    (tmp_path / "text").write_text(TEXT * 6)
    assert eager(run(tiny, tmp_path / "out", "--text", tmp_path / "text")).generate("Hi")


def test_transformers_refuses_the_folder_in_place_of_making_up_its_matrices(quantized):
    with pytest.raises(OSError, match="only-corelm"):
        AutoModelForCausalLM.from_pretrained(quantized)


def test_a_large_model_is_written_in_shards(tiny, quantized, tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "SHARD_BYTES", 20_000)
    assert len([*run(tiny, tmp_path / "out").glob("model-*.safetensors")]) > 2
    params = SamplingParams(temperature=0, logprobs=1)
    assert eager(tmp_path / "out").generate("Hi", params) == eager(quantized).generate("Hi", params)


def test_a_shard_of_another_run_is_refused(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "SHARD_BYTES", 20_000)
    first, second = (run(tiny, tmp_path / str(seed), "--seed", seed) for seed in (1, 2))
    shutil.copy(second / "model-00002.safetensors", first)
    with pytest.raises(StartError, match="do not belong"):
        eager(first)


def test_a_folder_takes_one_run_at_a_time(tiny, tmp_path):
    with writer.new_checkpoint(tmp_path), pytest.raises(StartError, match="another run"):
        run(tiny, tmp_path)


def test_a_template_that_refuses_leaves_free_text(tiny_copy, tmp_path):
    (tiny_copy / "chat_template.jinja").write_text("{{ raise_exception('no') }}")
    assert eager(run(tiny_copy, tmp_path / "out")).generate("Hi")


@pytest.mark.parametrize("name", ["lm_head", "model.layers.1.mlp.up_proj", "model.norm"])
def test_damaged_weights_give_no_checkpoint(tiny_copy, tmp_path, name):
    edit_weights(tiny_copy, lambda weights: weights[f"{name}.weight"][..., 2].fill_(math.nan))
    (tmp_path / "text").write_text(TEXT)
    with pytest.raises(StartError, match="may be damaged"):
        run(tiny_copy, tmp_path / "out", "--text", tmp_path / "text")
    assert not [*(tmp_path / "out").iterdir()]


def test_a_text_file_as_windows_saves_it_gives_the_same_checkpoint(tiny, quantized, tmp_path):
    (tmp_path / "unix").write_text(TEXT)
    (tmp_path / "windows").write_text(TEXT, "utf-8-sig", newline="\r\n")
    unix, windows = (
        run(tiny, tmp_path / f"{n}.out", "--text", tmp_path / n) for n in ("unix", "windows")
    )
    assert eager(unix).generate("Hi") == eager(windows).generate("Hi")
    assert files(unix)["model.safetensors"] != files(quantized)["model.safetensors"]


@pytest.mark.parametrize(
    ("content", "named"),
    [(b"Too short.", "too short"), (TEXT.encode("utf-16"), "as UTF-8")],
    ids=["short", "UTF-16"],
)
def test_a_text_file_that_cannot_serve_is_refused(tiny, tmp_path, content, named):
    (tmp_path / "text").write_bytes(content)
    with pytest.raises(StartError, match=named):
        run(tiny, tmp_path / "out", "--text", tmp_path / "text")


def test_what_cannot_be_quantized_is_refused(tiny, quantized, tmp_path):
    before = files(quantized)
    with pytest.raises(StartError, match="is not empty"):
        run(tiny, quantized)
    assert files(quantized) == before
    for setting in ("int4", "int5"):
        with pytest.raises(StartError, match="quantized already"):
            run(quantized, tmp_path / "again", "-q", setting)
    with pytest.raises(StartError, match="in int4 already"):
        eager(quantized, quantization="int8")


def test_an_interrupted_run_leaves_nothing_that_looks_whole(tiny, tmp_path, monkeypatch):
    out, killed = tmp_path / "out", tmp_path / "killed"

    def interrupt(*_):
        shutil.copytree(out, killed)  # as SIGKILL would leave it
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(writer, "SHARD_BYTES", 20_000)
        patch.setattr(divergence, "measure_divergence", interrupt)
        run(tiny, out, "--save-text", tmp_path / "text")
    assert not (tmp_path / "text").exists()
    assert not [*out.iterdir()] and [*killed.glob("*/*.safetensors")]
    with pytest.raises(StartError, match=r"config.json"):
        eager(killed)
    config = json.loads((run(tiny, killed) / "config.json").read_text())
    assert config["quantization_config"]["version"] == 1 and eager(killed).generate("Hi")
