"""The docs' examples run, and the names that they show exist."""

import argparse
import re
import shlex
import shutil
import subprocess
from contextlib import ExitStack, suppress
from dataclasses import asdict
from functools import partial
from importlib import import_module
from pathlib import Path
from unittest.mock import patch

import pytest
from huggingface_hub import constants
from pydantic import BaseModel

import corelm
from corelm.server.cli import main, vllm_flags
from corelm.server.cli.flags import engine_config, parse_flags
from corelm.server.cli.serve import api_config, serve_parser
from tests.checkpoints import write_tiny
from tests.encoders import write_cross_encoder, write_encoder
from tests.servers import threaded_server, user


def without_code(text):
    return re.sub(r"(?s)```.*?```", "", text)


ROOT = Path(__file__).parents[1]
PAGES = {path.name: path.read_text() for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")]}
# The others show the commands of benchmarks, and code for the source tree.
USER_PAGES = sorted(PAGES.keys() - {"performance.md", "extending.md", "testing.md", "format.md"})
PROSE = "\n".join(without_code(PAGES[name]) for name in USER_PAGES)
SHOWN = set(re.findall(r"`([^`\n]+)`", PROSE))
SOURCE = "\n".join(
    path.read_text()
    for folder in ("configs", "model", "ops", "server", "deploy")
    for path in (ROOT / folder).rglob("*")
    if path.suffix in (".py", ".yaml", ".cfg", ".lua", ".cpp", ".h")
)
MODELS = (
    "Qwen/Qwen3-0.6B Qwen/Qwen3-Embedding-0.6B HuggingFaceTB/SmolLM2-135M-Instruct "
    "HuggingFaceTB/SmolLM2-360M-Instruct HuggingFaceTB/SmolLM2-1.7B-Instruct"
)
ENCODERS = {
    "sentence-transformers/all-MiniLM-L6-v2": write_encoder,
    "cross-encoder/ms-marco-MiniLM-L6-v2": write_cross_encoder,
}
SMALLER = {"quantize": ["--tokens", "1K"], "bench": ["--context", "99", "--clients", "2"]}


def blocks(page, language):
    return re.findall(rf"(?s)```{language}\n(.*?)```", PAGES[page])


@pytest.fixture(scope="module")
def stand_in(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("stand-in"), max_position_embeddings=32768)


@pytest.fixture
def workplace(stand_in, tmp_path, monkeypatch):
    """A folder and a hub cache in which every model that the docs name is a tiny one."""
    for name in [*MODELS.split(), *ENCODERS]:
        repository = tmp_path / "hub" / f"models--{name.replace('/', '--')}"
        folder = repository / "snapshots" / ("a" * 40)
        ENCODERS.get(name, partial(shutil.copytree, stand_in))(folder)
        (repository / "refs").mkdir()
        (repository / "refs/main").write_text("a" * 40)
        if "Embedding" in name:
            (folder / "modules.json").write_text('[{"type": "Normalize", "path": ""}]')
    for name in ("MODEL", "BIG", "SMALL"):
        (tmp_path / name).symlink_to(stand_in)
    (tmp_path / "configs").symlink_to(ROOT / "configs")
    request = '{"custom_id": "a", "url": "/v1/completions", "body": {"prompt": "a"}}'
    for name in ("in.jsonl", "requests.jsonl"):
        (tmp_path / name).write_text(request)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(main, "_prepare_process", lambda: None)
    monkeypatch.chdir(tmp_path)


def serve(words):
    flags = parse_flags(serve_parser(), words)
    settings, api = asdict(engine_config(flags)), asdict(api_config(flags))
    chat = api.pop("chat")
    return threaded_server(settings.pop("model"), api, chat, **settings)


@pytest.mark.parametrize("page", [page for page in USER_PAGES if blocks(page, "sh")])
def test_commands_run(page, workplace, monkeypatch):
    """`curl` and `corelm chat` talk to the server that the page started last."""
    lines = "".join(blocks(page, "sh")).replace("\\\n", "").splitlines()
    with ExitStack() as running:
        for program, *words in filter(None, (shlex.split(line, comments=True) for line in lines)):
            if program == "make":
                assert re.search(rf"(?m)^{words[0]}:", (ROOT / "Makefile").read_text())
            if program == "make" and words[0] == "serve":
                default = re.search(r"ARGS \?= (.*)", (ROOT / "Makefile").read_text())[1]
                program, words = "serve", ("".join(words[1:])[len("ARGS=") :] or default).split()
            if program == "serve":
                running.close()
                client = running.enter_context(serve(words))
                if client.worker.engine.validator.has_head:
                    client.complete(prompt="a", max_tokens=1)
                else:
                    client.ok("/v1/embeddings", input="a")
            elif program == "curl":
                words = [word.replace(":8000", f":{client.port}") for word in words]
                subprocess.run(["curl", "--fail-with-body", "--silent", *words], check=True)
            elif program == "corelm":
                chat = ["--url", str(client.base_url), "-q", "Hi"] if words[0] == "chat" else []
                try:
                    main.main([*words, *SMALLER.get(words[0], chat)])
                except SystemExit as ended:
                    assert not ended.code


class City(BaseModel):
    name: bool


@pytest.mark.parametrize(
    "code",
    [code for page in USER_PAGES for code in blocks(page, "python") if "ChatOpenAI" not in code],
)
def test_python_runs(code, workplace, client):
    names = {"openai": import_module("openai"), "MODEL": "tiny", "City": City}
    exec(code.replace(":8000", f":{client.port}"), names | {"messages": user("Hi")})


def flags_of(command):
    with patch.object(argparse.ArgumentParser, "parse_args", autospec=True) as parse:
        parse.side_effect = SystemExit
        with suppress(SystemExit):
            import_module(main.COMMANDS[command][0]).main(["--config="])
    return set(parse.call_args[0][0]._option_string_actions)


def test_flags_exist():
    known = {flag for command in main.COMMANDS for flag in flags_of(command)}
    shown = {
        flag
        for text in SHOWN
        if text.startswith(("-", "serve ", "corelm "))
        for flag in re.findall(r"(?<!\S)--?[a-z][a-z-]*[a-z](?![-*\w])", text)
    }
    assert "--enable-lora" in known & {*vllm_flags.REFUSED} and len(shown) > 40
    assert shown - known == set()


def test_routes_exist(client):
    shown = {re.sub("^(GET|POST) ", "", text) for text in SHOWN if re.match("(GET |POST )?/", text)}
    paths = shown - {"/v1", "/cache"}
    assert len(paths) > 15
    for path in (path.replace("NAME", "tiny") for path in paths):
        assert {client.get(path).status_code, client.post(path, json={}).status_code} != {404}, path


def test_fields_are_read(client):
    schemas = client.get("/openapi.json").json()["components"]["schemas"]
    for heading, bodies in (
        ("Fields", "CompletionBody ChatBody ResponsesBody StructuredOutputs Text Reasoning"),
        ("Embeddings and scores", "EmbeddingBody ScoreBody RerankBody"),
    ):
        section = PAGES["api.md"].split(f"## {heading}\n")[1].split("\n## ")[0]
        rows = re.sub(r"\(.*?\)|such as `\w+`", "", "\n".join(re.findall(r"(?m)^\|.*", section)))
        shown = {name.split(".")[0] for name in re.findall(r"`([a-z_.]+)`", rows)}
        known = {name for body in bodies.split() for name in schemas[body]["properties"]}
        assert len(shown) > 10 and shown - known == set()


def test_metrics_are_served(client):
    shown, served = (
        {t.rstrip("*") for t in SHOWN if t.startswith("vllm:")},
        client.get("/metrics").text,
    )
    assert shown and {name for name in shown if name not in served} == set()


def test_python_names_exist():
    paragraph = PAGES["api.md"].split("## Without a server\n\n")[1].split("\n\n")[0]
    shown = re.findall(r"`(\w+)`", paragraph)
    assert len(shown) > 10
    assert [
        n for n in shown if not (n == "corelm" or hasattr(corelm, n) or hasattr(corelm.LLM, n))
    ] == []


def test_variables_and_other_names_are_in_the_source():
    shown = {text for text in SHOWN if re.fullmatch(r"[A-Za-z0-9]+(_[A-Za-z0-9]+)+", text)}
    of_libraries = {"HF_HOME"}
    assert len(shown) > 100 and {name for name in shown if name not in SOURCE} <= of_libraries


def test_files_and_links_exist():
    folders = "benchmarks", "configs", "model", "ops", "scripts", "server", "src", "tests"
    files = "".join(f"{path}\n" for folder in folders for path in (ROOT / folder).rglob("*"))
    for page, text in PAGES.items():
        for name in re.findall(r"`([\w/]+\.(?:py|cpp|h))`", text):
            assert f"{name}\n" in files or "relu" in name, (page, name)
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", without_code(text)):
            path = ROOT / ("" if page == "README.md" else "docs") / (target or page)
            assert path.exists(), (page, target)
            if anchor:
                titles = re.findall(r"(?m)^#+ (.*)", path.read_text().lower())
                assert anchor in [re.sub(r"[^\w -]", "", t).replace(" ", "-") for t in titles], (
                    page,
                    anchor,
                )
