"""The real commands, as a user runs them."""

import os
import shutil
import socket
import subprocess
import sys

import pytest

from tests.checkpoints import TRAINED
from tests.servers import BIN, command_server, user

QWEN3 = "Qwen/Qwen3-0.6B"


def assert_knows_paris(client, model):
    reply = client.openai.chat.completions.create(
        model=model, messages=user("What is the capital of France?"), temperature=0, max_tokens=12
    )
    assert "Paris" in reply.choices[0].message.content


@pytest.fixture(scope="module")
def offline(talking, tmp_path_factory):
    """An environment whose hub cache holds `talking` under Qwen3's name."""
    cache, commit = tmp_path_factory.mktemp("hub"), "a" * 40
    repository = cache / "models--Qwen--Qwen3-0.6B"
    shutil.copytree(talking, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    return os.environ | {"HF_HUB_CACHE": str(cache), "HF_HUB_OFFLINE": "1"}


@pytest.mark.parametrize(
    ("flags", "logged"),
    [
        (["--enforce-eager"], "Mode: eager"),
        ([], "Inductor: rms_norm"),
    ],
)
def test_qwen3_by_name_from_the_cache(tmp_path, offline, flags, logged):
    log = tmp_path / "log"
    with command_server(
        log, "serve", QWEN3, *flags, "--max-model-len", 4096, env=offline
    ) as client:
        assert_knows_paris(client, QWEN3)
        assert client.get("/health").status_code == 200
    assert logged in log.read_text() and client.process.returncode == 0


def test_smollm2_by_name_from_the_hub(tmp_path):
    words = [
        "corelm",
        "serve",
        TRAINED,
        "--revision",
        "main",
        "--served-model-name",
        "smol",
        "--enforce-eager",
    ]
    with command_server(tmp_path / "log", *words) as client:
        assert_knows_paris(client, "smol")


def failure(*words, env=None):
    done = subprocess.run(
        [BIN / "serve", *map(str, words)], env=env, capture_output=True, text=True
    )
    assert done.returncode == 1
    [line] = done.stderr.splitlines()
    return line


def test_a_failed_start_is_one_line(offline):
    assert "HF_HUB_OFFLINE" in failure("some/model", "--port", 0, env=offline)
    assert "--colour" in failure("--colour")
    with socket.create_server(("127.0.0.1", 0)) as busy:
        assert "--port" in failure("--port", busy.getsockname()[1])


def test_help_does_not_import_torch():
    code = "from corelm.server.cli.main import main; main(['serve', '--help'])"
    done = subprocess.run([sys.executable, "-X", "importtime", "-c", code], capture_output=True)
    assert b"--enforce-eager" in done.stdout and b" torch" not in done.stderr
