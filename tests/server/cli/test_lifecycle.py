"""How the real command stops, idles, and speaks TLS."""

import json
import os
import ssl
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest

from tests.servers import command_server, metric, wait_until

COMPLETIONS = "/v1/completions"
# Makes each step slow, and the engine fail on a prompt that starts with token 7. As in some
# containers, threads may not be bound.
SITE = """
import os, time
from corelm.model.run.runner import Runner
def run(self, jobs, real=Runner.run):
    time.sleep(0.05)
    assert not any(job.chunk.start == 0 and job.chunk.token_ids[0] == 7 for job in jobs)
    real(self, jobs)
Runner.run = run
def refuse(*_):
    raise PermissionError
os.sched_setaffinity = refuse
"""


@pytest.fixture
def slow_server(tiny, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(SITE)
    flags = ["--enforce-eager", "--shutdown-timeout", 6, "--max-num-seqs", 2]
    env = {"PYTHONPATH": str(tmp_path), "VLLM_CPU_OMP_THREADS_BIND": "0"}
    with command_server(tmp_path / "log", "serve", tiny, *flags, env=os.environ | env) as client:
        yield client


def test_sigterm_finishes_what_it_can_and_exits_with_0(slow_server):
    client, body = slow_server, {"prompt": "a", "ignore_eos": True}
    with ThreadPoolExecutor() as pool:
        short = pool.submit(client.complete, **body, max_tokens=40)
        endless = pool.submit(client.chunks, COMPLETIONS, **body, max_tokens=1000)
        wait_until(lambda: metric(client, "num_requests_running") == 2)
        client.process.terminate()
        wait_until(lambda: client.get("/health").status_code == 503)
        assert "stopping" in client.refusal(COMPLETIONS, 503, prompt="a")["message"]
        assert short.result()["usage"]["completion_tokens"] == 40
        assert endless.result()[-1]["error"]["code"] == 503
    assert client.process.wait(10) == 0


def test_a_dead_engine_ends_the_process(slow_server):
    long = {"prompt": "a", "ignore_eos": True, "max_tokens": 1000}
    with ThreadPoolExecutor() as pool:
        running = pool.submit(slow_server.chunks, COMPLETIONS, **long)
        wait_until(lambda: metric(slow_server, "num_requests_running") == 1)
        slow_server.refusal(COMPLETIONS, 500, prompt=[7], n=3)  # two of its choices still wait
        assert running.result()[-1]["error"]["code"] == 500
    assert slow_server.get("/health").status_code == 503
    assert slow_server.process.wait(10) == 1


def cpu_seconds(pid):
    tasks = Path(f"/proc/{pid}/task").glob("*/schedstat")
    return sum(int(task.read_text().split()[0]) for task in tasks) / 1e9


def test_tls_a_clean_log_and_no_cpu_when_idle(tiny, tmp_path):
    cert, key, log = tmp_path / "cert", tmp_path / "key", tmp_path / "log"
    openssl = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=a -addext"
    openssl += f" subjectAltName=IP:127.0.0.1 -out {cert} -keyout {key}"
    subprocess.run(openssl.split(), check=True, capture_output=True)
    flags = ["--ssl-certfile", cert, "--ssl-keyfile", key, "--ssl-ca-certs", cert]
    flags += ["--ssl-cert-reqs", 2, "--api-key", "hush1", "--uvicorn-log-level", "trace"]
    env = os.environ | {"VLLM_LOGGING_LEVEL": "DEBUG"}
    with command_server(log, "serve", tiny, "--enforce-eager", *flags, env=env) as client:
        url = f"https://127.0.0.1:{client.port}{COMPLETIONS}?key=hush2"
        context = ssl.create_default_context(cafile=cert)
        with pytest.raises(httpx.TransportError):
            httpx.post(url, verify=context)
        context.load_cert_chain(cert, key)
        headers = {"authorization": "Bearer hush1", "content-type": "application/json"}
        for prompt, status in (("hush3", 200), (["hush4", 1], 400)):
            content = json.dumps({"prompt": prompt})
            response = httpx.post(url, content=content, headers=headers, verify=context)
            assert response.status_code == status
        time.sleep(0.5)
        before = cpu_seconds(client.process.pid)
        time.sleep(2)
        assert cpu_seconds(client.process.pid) - before < 0.02
    assert COMPLETIONS in log.read_text() and "hush" not in log.read_text()
