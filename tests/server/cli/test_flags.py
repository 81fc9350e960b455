import logging
import os
from contextlib import suppress
from pathlib import Path
from unittest.mock import Mock

import pytest

from corelm import StartError
from corelm.configs.engine import EngineConfig
from corelm.server.cli.flags import engine_config, parse_flags
from corelm.server.cli.serve import api_config, serve_parser

PRESETS = sorted(Path("configs/presets").glob("*.yaml"))
EXPECTED = EngineConfig(
    model="m",
    max_model_len=4096,
    enforce_eager=True,
    enable_prefix_caching=False,
    compilation_config={"custom_ops": ["none"]},
)


def settings(*argv):
    flags = parse_flags(serve_parser(), [*map(str, argv)])
    api_config(flags)
    return engine_config(flags)


def test_command_line():
    rest = ["--enforce-eager", "--no-enable-prefix-caching", "-cc", '{"custom_ops": ["none"]}']
    assert settings("m", "--max-model-len", "4096", *rest) == EXPECTED
    assert settings("--model", "m", "--max_model_len=4K", *rest) == EXPECTED
    assert settings() == EngineConfig(model="Qwen/Qwen3-0.6B")


@pytest.mark.parametrize(
    "text",
    [
        "model: m\nmax-model-len: 4096\nenforce-eager: true\nenable-prefix-caching: false\n"
        "compilation-config: {custom_ops: [none]}\nseed:\n",
        "\ufeffModel: m\r\n\r\nMAX_MODEL_LEN: 4K\r\n--enforce-eager: 'True'\r\n"
        'no-enable-prefix-caching: yes\r\ncompilation_config: \'{"custom_ops": ["none"]}\'',
    ],
)
def test_config_file(tmp_path, text):
    (tmp_path / "c.yaml").write_bytes(text.encode())
    assert settings("--config", tmp_path / "c.yaml") == EXPECTED
    overridden = settings("other", "--max-model-len", 9, "--config", tmp_path / "c.yaml")
    assert (overridden.model, overridden.max_model_len) == ("other", 9)


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("seed: 1\nSeed: 2", "seed is set twice"),
        ("colour: red", "no flag colour"),
        ("enforce-eager: maybe", "true or false"),
        ("- seed", "flag: value"),
        ("seed: [", "line 1"),
        ("seed: x", "--seed"),
        ("a: &a [x, x]\nseed: [*a, *a]", "aliases"),
    ],
)
def test_bad_config_file(tmp_path, text, named):
    (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(StartError, match=f"c.yaml: .*{named}"):
        settings("--config", tmp_path / "c.yaml")


@pytest.mark.parametrize(
    ("argv", "named"),
    [
        (["--dtype", "float64"], "float64 is not implemented"),
        (["--threads", "0"], "--threads"),
        (["--max-model-len", "lots"], "whole number"),
        (["-cc", '{"backend": "x"}'], "backend is not implemented"),
        (["-cc", '{"custom_ops": "all"}'], "is a list"),
        (["a", "--model", "b"], "two models"),
        (["--api-key", "k", "some/model"], "put the model first"),
        (["-q", "hqq"], "--quantization hqq is not implemented"),
        (["--kv-cache-dtype", "fp8"], "fp8 is not implemented"),
        (["--enable-lora"], "--enable-lora is not implemented: give the adapter"),
        (["--tool-call-parser", "pythonic"], "or hermes"),
        (["--api-key", ""], "empty"),
        (["--ssl-certfile", "nowhere"], "--ssl-certfile"),
        (["--ssl-keyfile", __file__], "give --ssl-certfile"),
        (["--chat-template", "nowhere"], "cannot read nowhere"),
    ],
)
def test_bad_flags(argv, named):
    with pytest.raises(StartError, match=named):
        settings(*argv)


def test_config_values_stay_as_typed(tmp_path):
    (tmp_path / "c.yaml").write_text(
        "model: 2024_01\nrevision: 0123\nserved-model-name: [3.10, no]"
    )
    expected = EngineConfig(model="2024_01", revision="0123", served_model_name=["3.10", "no"])
    assert settings("--config", tmp_path / "c.yaml") == expected


def test_a_gpu_users_command_line(caplog):
    line = (
        "m -tp 2 --gpu_memory_utilization 0.9 --trust-remote-code --enable-auto-tool-choice -O2 "
        "--kv-cache-dtype auto -cc.cudagraph_mode=FULL -cc.mode none "
        "-cc.custom_ops+=none,+rms_norm --hf-overrides.rope_parameters.factor 4 "
        "--max-model-len auto --no-enable-lora --structured-outputs-config.backend guidance"
    )
    with caplog.at_level("INFO"):
        chosen = settings(*line.split())
    assert chosen == EngineConfig(
        model="m",
        compilation_config={"mode": "none", "custom_ops": ["none", "+rms_norm"]},
        hf_overrides={"rope_parameters": {"factor": 4}},
    )
    assert not chosen.is_compiled
    assert caplog.text.count("Ignoring") == 8


def test_vllms_variables(monkeypatch, caplog):
    core, masks = min(os.sched_getaffinity(0)), []
    monkeypatch.setattr(os, "sched_setaffinity", lambda _, cores: masks.append(cores))
    for name, value in {
        "VLLM_API_KEY": "k",
        "VLLM_CPU_KVCACHE_SPACE": "2",
        "VLLM_CPU_OMP_THREADS_BIND": f"{core}-{core + 2},9",
        "VLLM_USE_V1": "1",
    }.items():
        monkeypatch.setenv(name, value)
    with caplog.at_level("INFO"):
        flags = parse_flags(serve_parser(), ["--kv-cache-memory-bytes", "1G"])
    assert (api_config(flags).api_key, engine_config(flags).kv_cache_memory_bytes) == (
        ["k"],
        2 << 30,
    )
    assert [*map(set, masks)] == [{core, core + 1, core + 2, 9} & os.sched_getaffinity(0)]
    assert "Ignoring VLLM_USE_V1" in caplog.text


def test_binding_threads_without_the_privilege_is_only_a_warning(monkeypatch, caplog):
    monkeypatch.setattr("os.sched_setaffinity", Mock(side_effect=PermissionError))
    monkeypatch.setenv("VLLM_CPU_OMP_THREADS_BIND", "0-1")
    assert settings().threads is None and "Ignoring VLLM_CPU_OMP_THREADS_BIND" in caplog.text


@pytest.mark.parametrize("key", ["", " ", "\n"])
def test_an_empty_key_does_not_open_the_server(monkeypatch, key):
    monkeypatch.setenv("VLLM_API_KEY", key)
    with pytest.raises(StartError, match="VLLM_API_KEY is empty"):
        api_config(parse_flags(serve_parser(), []))


@pytest.mark.parametrize("value", ["", "~", "null", "''", "' '", "[]", "{}", "[k, ~]", "\n  -"])
@pytest.mark.parametrize("name", ["api-key", "API_KEY"])
def test_an_empty_key_in_a_file_does_not_open_the_server(tmp_path, name, value):
    (tmp_path / "c.yaml").write_text(f"model: m\n{name}: {value}\n")
    with pytest.raises(StartError, match=r"api-key.* is empty"):
        settings("--config", tmp_path / "c.yaml")


@pytest.mark.parametrize(
    "words",
    [
        ["--api-key", ""],
        ["--api-key", " \t"],
        ["--api_key="],
        ["--api-key"],
        ["--api-key", "k", ""],
        ["--api-key", "k", "--api-key", ""],
        ["--api-key.x="],
        ["--config", ""],
    ],
    ids=str,
)
@pytest.mark.parametrize("real_key", ["nowhere", "variable", "file"])
def test_an_empty_key_in_a_flag_does_not_open_the_server(tmp_path, monkeypatch, words, real_key):
    (tmp_path / "c.yaml").write_text("api-key: real")
    if real_key == "variable":
        monkeypatch.setenv("VLLM_API_KEY", "real")
    config = ["--config", tmp_path / "c.yaml"] if real_key == "file" else []
    with pytest.raises(StartError, match=r"--api-key|--config is empty"):
        settings("m", *config, *words)


def test_two_dashes_as_the_key_do_not_open_the_server(tmp_path):
    (tmp_path / "c.yaml").write_text("api-key: --")
    for words in (["--api-key=--"], ["--config", str(tmp_path / "c.yaml")]):
        with suppress(StartError):  # older versions of argparse drop the dashes
            assert api_config(parse_flags(serve_parser(), words)).api_key == ["--"]


def test_an_empty_variable_does_not_replace_a_real_key(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "")
    (tmp_path / "c.yaml").write_text("api-key: real")
    for words in (["--api-key", "real"], ["--config", str(tmp_path / "c.yaml")]):
        config = api_config(parse_flags(serve_parser(), words))
        assert config.api_key == ["real"] and "real" not in repr(config)


def test_numa_binding_is_ignored_with_advice(caplog):
    with caplog.at_level("INFO"):
        assert settings("--numa-bind", "m") == settings("--no-numa-bind", "m") == settings("m")
    assert caplog.text.count("VLLM_CPU_OMP_THREADS_BIND") == 2


def test_an_empty_certificate_does_not_switch_tls_off(tmp_path):
    (tmp_path / "c.yaml").write_text("ssl-certfile:\n")
    for argv in (["--config", tmp_path / "c.yaml"], ["--ssl-certfile", ""]):
        with pytest.raises(StartError, match="ssl-certfile"):
            settings(*argv)


def test_cors_and_root_path():
    words = ["--allowed-origins", '["http://a.example"]', "--root-path", "/llm"]
    config = api_config(parse_flags(serve_parser(), words))
    assert (config.allowed_origins, config.root_path) == (["http://a.example"], "/llm")


def test_presets_parse():
    assert PRESETS and all(settings("--config", preset).enforce_eager for preset in PRESETS)


def test_a_second_config_file_adds_to_the_first(tmp_path):
    (tmp_path / "a.yaml").write_text("seed: 1\nthreads: 1\nport: 1\napi-key: [k1, k2]")
    (tmp_path / "b.yaml").write_text("seed: 2\nthreads: 2\nserved-model-name: [x]")
    words = ["m", f"--config={tmp_path}/a.yaml", "--threads=3", f"--config={tmp_path}/b.yaml"]
    api = api_config(parse_flags(serve_parser(), words))
    assert (api.api_key, api.port) == (["k1", "k2"], 1)
    assert settings(*words) == EngineConfig(model="m", seed=2, threads=3, served_model_name=["x"])


def test_vllms_harmless_flags_are_accepted(caplog):
    caplog.set_level("INFO", "corelm")
    words = "--stream-interval 4 --disable-fastapi-docs --no-use-tqdm-on-load --log-level debug"
    assert settings("m", *words.split()) == settings("m")
    assert caplog.text.count("Ignoring") == 3 and logging.getLogger("corelm").level == logging.DEBUG


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        ("-c 4096", "write --max-model-len"),
        ("--ctx_size=9", "--max-model-len"),
        ("-ngl 0", "leave"),
    ],
)
def test_another_servers_flag_is_answered_with_ours(words, advice):
    with pytest.raises(StartError, match=advice):
        settings("m", *words.split())
