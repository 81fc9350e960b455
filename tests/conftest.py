import shutil
import time
from contextlib import ExitStack

import pytest
import torch

from benchmarks.make_checkpoint import copy_qwen3_files, make_talking
from corelm.model.run.runner import Runner
from corelm.server.engine.engine import Engine
from corelm.server.engine.speculation.lookup import PromptLookup
from corelm.server.notices import log_once
from tests.checkpoints import TRAINED, byte_tokenizer, thinking_tokenizer, write_tiny
from tests.scripts import scripted
from tests.servers import threaded_server


@pytest.fixture(autouse=True)
def fresh_notices():
    log_once.cache_clear()


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def tiny_copy(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "copy")


@pytest.fixture(scope="session")
def talking(tmp_path_factory):
    folder = tmp_path_factory.mktemp("talking")
    torch.manual_seed(0)
    make_talking(folder, TRAINED)
    return folder


@pytest.fixture(scope="session")
def tiny_qwen3(tmp_path_factory):
    """Tiny random weights under Qwen3's real tokenizer, template and sampling defaults."""
    folder = write_tiny(tmp_path_factory.mktemp("qwen3"), vocab_size=151936, eos_token_id=151645)
    config = (folder / "config.json").read_text()
    (folder / "chat_template.jinja").unlink()
    try:
        copy_qwen3_files(folder)
    except FileNotFoundError as error:
        pytest.skip(str(error))
    (folder / "config.json").write_text(config)
    return folder


@pytest.fixture(scope="session")
def client(tiny):
    with threaded_server(tiny, max_model_len=512) as client:
        yield client


@pytest.fixture(scope="session")
def thinker(tmp_path_factory):
    """A server whose template has reasoning and tool calls, each mark one token."""
    folder = write_tiny(tmp_path_factory.mktemp("thinker"))
    thinking_tokenizer().save_pretrained(folder)
    with threaded_server(folder) as client:
        yield client


@pytest.fixture
def script():
    """script(text) makes new sequences say `text`, then end, as far as their rules allow."""

    def say(text, tokenizer=None):
        tokenizer = tokenizer or byte_tokenizer()
        tokens = [*tokenizer.encode(text, add_special_tokens=False), tokenizer.eos_token_id]
        scripts.close()
        scripts.enter_context(scripted(tokens))

    with ExitStack() as scripts:
        yield say


@pytest.fixture
def think(script):
    """`script`, for the thinker."""
    return lambda text: script(text, thinking_tokenizer())


@pytest.fixture
def requests(monkeypatch):
    """The requests that reach any engine during the test."""
    seen, add = [], Engine.add
    monkeypatch.setattr(Engine, "add", lambda self, new: seen.append(new) or add(self, new))
    return seen


@pytest.fixture
def slow_steps(monkeypatch):
    """Each also gives only one token."""
    run = Runner.run
    monkeypatch.setattr(PromptLookup, "draft", lambda *_: {})
    monkeypatch.setattr(Runner, "run", lambda *args: time.sleep(0.05) or run(*args))
