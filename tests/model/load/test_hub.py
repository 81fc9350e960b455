"""A start that cannot get its model ends in one clear line, and the next start is unharmed."""

import hashlib
import json
import os
import resource
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants

from corelm.configs.errors import StartError
from corelm.model.sources.files import ModelFiles
from corelm.model.sources.safetensors import SafetensorsSource
from tests.checkpoints import eager, edit_json
from tests.ggufs import write_gguf
from tests.servers import BIN, command_server, free_port

COMMIT = "a" * 40
REFUSALS = {
    "unknown": (404, "RepoNotFound"),
    "gated": (403, "GatedRepo"),
    "empty": (404, "EntryNotFound"),
}


def find_model(*location):
    return ModelFiles(*location).download(SafetensorsSource.weight_files)


class Hub(BaseHTTPRequestHandler):
    """Serves one folder under any name, with the fault that its server names."""

    def do_GET(self):
        folder, fault, path = self.server.folder, self.server.fault, self.path.split("?")[0]
        if fault in REFUSALS:
            return self.answer(b"{}", REFUSALS[fault][0], {"X-Error-Code": REFUSALS[fault][1]})
        if isinstance(fault, int):
            return self.answer(b"", fault)
        if path.endswith((f"/tree/{COMMIT}", "/tree/main")):
            tree = [
                {"type": "file", "path": str(file.relative_to(folder)), "oid": COMMIT}
                | {"size": file.stat().st_size}
                for file in folder.rglob("*.*")
            ]
            return self.answer(json.dumps(tree).encode())
        if "/tree/" in path:
            return self.answer(b"", 404)
        if path.startswith("/api/"):  # as a mirror whose index is ahead of its files
            return self.answer(json.dumps({"id": "some/model", "sha": "b" * 40}).encode())
        content = (folder / path.split("/", 5)[-1]).read_bytes()
        headers = {"ETag": hashlib.sha1(content).hexdigest(), "X-Repo-Commit": COMMIT}
        is_cut = fault == "cut" and self.command == "GET" and path.endswith("safetensors")
        return self.answer(content[:999] if is_cut else content, 200, headers)

    do_HEAD = do_GET

    def answer(self, content, status=200, headers=None):
        self.send_response(status)
        for name, value in ({"Content-Length": len(content)} | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content * (self.command == "GET"))

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tiny_copy):
    for name in ("own.py", "pytorch_model.bin"):
        (tiny_copy / name).write_text("unwanted")
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder = tiny_copy
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


def last_line(*words, env, most_file_bytes=resource.RLIM_INFINITY):
    as_any_user = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] * (not os.geteuid())
    command = [*as_any_user, "prlimit", f"--fsize={most_file_bytes}", BIN / "serve", *words]
    env = env | {"PYTHONDONTWRITEBYTECODE": "1"}  # Python would keep bytecode that the limit cut
    command += ["--port", "0"]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)
    assert done.returncode == 1 and "Traceback" not in done.stderr, done.stderr
    assert done.stderr.splitlines()[-1].startswith("error: "), done.stderr
    return done.stderr.splitlines()[-1]


def test_each_fault_then_a_sound_download(local_hub, tmp_path, monkeypatch):
    hub, cache = local_hub, str(tmp_path / "hub")
    lines = {"unknown": "check the name", "gated": "gated", "empty": "no config", "cut": "again"}
    template = f"http://127.0.0.1:{free_port()}" + "/{repo_id}/resolve/{revision}/{filename}"
    with monkeypatch.context() as patch, pytest.raises(StartError, match="cannot reach"):
        patch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        find_model("some/model", None, cache)
    for hub.fault, named in lines.items():
        with pytest.raises(StartError, match=named):
            find_model("some/model", None, cache)
    env = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    env |= {"HF_HOME": str(tmp_path), "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}"}
    words = "some/model", "--enforce-eager"
    hub.fault = None
    # A limit on the size of files stands in for a full disk.
    assert "--download-dir" in last_line(*words, env=env, most_file_bytes=30000)
    with command_server(tmp_path / "log", "serve", *words, env=env) as client:
        client.complete(prompt="a")
    fetched = {path.suffix for path in tmp_path.glob("hub/*/snapshots/*/*")}
    assert fetched == {".json", ".jinja", ".safetensors"}


@pytest.mark.parametrize(
    ("model", "status", "named"),
    [
        ("some/model", 403, "answered 403.*HF_TOKEN"),
        ("some/model", 407, "answered 407.*proxy"),
        ("some/model", 429, "answered 429.*later"),
        ("some/model", 503, "answered 503.*later"),
        ("some/model", 200, "HF_ENDPOINT"),  # as a login page, without the hub's headers
        ("a/mistyped/folder", 200, "neither a folder nor a model"),
    ],
)
def test_an_answer_is_not_called_a_lost_network(local_hub, tmp_path, model, status, named):
    local_hub.fault = status
    with pytest.raises(StartError, match=named):
        find_model(model, None, str(tmp_path))


@pytest.fixture
def local_hub(hub, monkeypatch):
    endpoint, hub.fault = f"http://127.0.0.1:{hub.server_port}", None
    template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", endpoint)
    monkeypatch.setattr("time.sleep", lambda _: None)  # between the client's retries
    return hub


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "mamba"}, "mamba"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"intermediate_size": 10**12}, "MiB more"),
    ],
)
def test_a_refusal_needs_only_the_config(local_hub, tmp_path, changes, named):
    edit_json(local_hub.folder / "config.json", **changes)
    with pytest.raises(StartError, match=named):
        eager("some/model", download_dir=str(tmp_path / "hub"))
    assert [path.name for path in tmp_path.glob("hub/*/snapshots/*/*")] == ["config.json"]


def test_a_gguf_file_is_refused_by_its_first_bytes(local_hub, tmp_path):
    write_gguf(local_hub.folder, local_hub.folder / "m-Q4_K_M.gguf", name="gemma2")
    with pytest.raises(StartError, match=r"architecture 'gemma2'.*google/gemma-4"):
        eager("some/model:Q4_K_M", download_dir=str(tmp_path / "hub"))
    assert not [*tmp_path.glob("hub/*/blobs/*")]


def test_offline_a_cache_needs_only_the_files_that_are_read(local_hub, tmp_path, monkeypatch):
    for name in ("merges.txt", "vocab.json", "tokenizer.model"):
        (local_hub.folder / name).write_text("unread")
    cache = str(tmp_path / "hub")
    folder = find_model("some/model", None, cache)
    (folder / "merges.txt").unlink(missing_ok=True)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert eager("some/model", download_dir=cache).generate("Hi")
    (folder / "generation_config.json").unlink()  # without it, replies would change in silence
    with pytest.raises(StartError, match="not cached"):
        eager("some/model", download_dir=cache)


@pytest.mark.long
def test_a_compile_cache_that_cannot_be_written(tiny, tmp_path):
    env = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    assert "--enforce-eager" in last_line(tiny, env=env, most_file_bytes=1000)


@pytest.mark.parametrize("name", ["model.safetensors", "."])
def test_a_file_or_folder_that_may_not_be_read(tiny_copy, name):
    (tiny_copy / name).chmod(0)
    assert f"may not read {tiny_copy / name}:" in last_line(tiny_copy, env=os.environ)


def test_a_name_from_ollama_is_answered_with_one_from_the_hub():
    with pytest.raises(StartError, match=r"Ollama's library.*HuggingFaceTB/"):
        eager("smollm2:135m")
