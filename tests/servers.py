"""Servers on the loopback interface: on a thread of this process, or as the real command."""

import json
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import httpx
import openai

from corelm.configs.api import ApiConfig
from corelm.configs.chat import ChatConfig
from corelm.configs.engine import EngineConfig
from corelm.server.api.http.service import Service
from corelm.server.api.http.transport.listener import bind_tcp
from corelm.server.api.server import Server
from corelm.server.engine.worker import EngineWorker

BIN = Path(sys.executable).parent


class Client(httpx.Client):
    def __init__(self, port, worker=None):
        super().__init__(base_url=f"http://127.0.0.1:{port}", timeout=120)
        self.port = port
        self.worker = worker
        self.openai = openai.OpenAI(base_url=f"{self.base_url}/v1", api_key="none", max_retries=0)

    def ok(self, path, **body):
        response = self.post(path, json=body)
        assert response.status_code == 200, response.text
        return response.json()

    def complete(self, **body):
        return self.ok("/v1/completions", **body)

    def chat(self, content="Hi", **body):
        return self.ok("/v1/chat/completions", **{"messages": user(content)} | body)

    def chunks(self, path, **body):
        response = self.post(path, json=body | {"stream": True})
        assert response.headers["content-type"].startswith("text/event-stream"), response.text
        *events, done, end = response.text.split("\n\n")
        assert (done, end) == ("data: [DONE]", "")
        return [json.loads(event.removeprefix("data: ")) for event in events]

    def prompt_text(self, request):
        return self.worker.engine.validator.tokenizer.decode(request.prompts[0])

    def refusal(self, path, status=400, **body):
        headers = {"content-type": "application/json"}
        response = self.post(path, content=json.dumps(body), headers=headers)
        assert response.status_code == status, response.text
        error = response.json()["error"]
        code = "context_length_exceeded" if error["message"].startswith("This model's") else status
        assert error.keys() == {"message", "type", "param", "code"} and error["code"] == code
        return error


def user(content):
    return [{"role": "user", "content": content}]


def open_request(client, **body):
    """A completion on a bare socket, to be read or left at will."""
    data = json.dumps({"prompt": "a", "max_tokens": 500, "ignore_eos": True} | body)
    connection = socket.create_connection(("127.0.0.1", client.port), timeout=120)
    head = "POST /v1/completions HTTP/1.1\r\nhost: x\r\ncontent-type: application/json\r\n"
    head += f"authorization: {client.headers.get('authorization', 'none')}\r\n"
    connection.sendall(f"{head}content-length: {len(data)}\r\n\r\n{data}".encode())
    return connection


@contextmanager
def undisturbed(client):
    """A request is running when the block starts. It, and the next one, get their solo result."""
    body = {"prompt": [1, 2], "temperature": 0, "max_tokens": 4, "logprobs": 1, "ignore_eos": True}
    expected, runner = client.complete(**body)["choices"], client.worker.engine.runner
    started, may_end = threading.Event(), threading.Event()

    def run(jobs):
        started.set()
        may_end.wait(0.2)
        type(runner).run(runner, jobs)

    with patch.object(runner, "run", run), ThreadPoolExecutor() as pool:
        alongside = pool.submit(client.complete, **body)
        assert started.wait(30)
        try:
            yield
        finally:
            may_end.set()
        assert alongside.result()["choices"] == expected
    assert client.complete(**body)["choices"] == expected


def resident_mib(pid, field="VmRSS:"):
    return int(Path(f"/proc/{pid}/status").read_text().split(field)[1].split()[0]) / 1024


def memory_growth_mib(pid, work):
    """How far the peak of a process's memory rises over its present level during `work`."""
    Path(f"/proc/{pid}/clear_refs").write_text("5")
    before = resident_mib(pid)
    work()
    return resident_mib(pid, "VmHWM:") - before


def metric(client, name):
    lines = client.get("/metrics").text.splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith(f"vllm:{name}{{"))


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.01)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def threaded_server(folder, api=None, chat=None, **settings):
    settings = {"enforce_eager": True, "served_model_name": ["tiny", "alias"]} | settings
    worker = EngineWorker(EngineConfig(model=str(folder), **settings))
    server = Server(Service(worker, ApiConfig(**api or {}, chat=ChatConfig(**chat or {}))))
    listener = bind_tcp("127.0.0.1", 0)
    listener.listen()
    thread = threading.Thread(target=server.run, args=([listener],))
    thread.start()
    try:
        with Client(listener.getsockname()[1], worker) as client:
            client.service = server.service
            yield client
    finally:
        server.should_exit = True
        thread.join()
        worker.stop()


@contextmanager
def command_server(log, *words, env=None):
    port = free_port()
    with log.open("w") as output:
        argv = [BIN / words[0], *map(str, words[1:]), "--port", str(port)]
        process = subprocess.Popen(argv, stdout=output, stderr=output, env=env, process_group=0)
    try:
        wait_until(lambda: "Serving" in log.read_text() or process.poll() is not None, 300)
        assert process.poll() is None, log.read_text()
        with Client(port) as client:
            client.process = process
            yield client
    finally:
        process.terminate()
        process.wait(60)
