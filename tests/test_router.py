"""HAProxy with the files in deploy/router, before real replicas and before stubs."""

import json
import os
import queue
import shutil
import socket
import subprocess
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from socketserver import BaseRequestHandler, UDPServer

import dns.message
import dns.rrset
import httpx
import pytest

from corelm.server.api.http.body_limits import MAX_BODY_BYTES
from tests.servers import Client, command_server, free_port, metric, open_request, user, wait_until

pytestmark = pytest.mark.skipif(not shutil.which("haproxy"), reason="haproxy is not on the PATH")

ROUTER = Path(__file__).parents[1] / "deploy/router"
KEY = "hush-key"  # whatever must stay out of the log has "hush" in it
CHAT, MIB = "/v1/chat/completions", 1 << 20
SYSTEM = {"role": "system", "content": "hush " * 20}
REPLY = {"role": "assistant", "content": "yes " * 10}


@contextmanager
def serving(server):
    with server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server
        finally:
            server.shutdown()


class NameServer(BaseRequestHandler):
    """Lists `server.ports` in SRV records, as a headless service does. Every name is 127.0.0.1."""

    def handle(self):
        data, sender = self.request
        response = dns.message.make_response(dns.message.from_wire(data))
        question = response.question[0]
        kind = question.rdtype.name
        services = [f"0 50 {port} pod-{port}.test." for port in self.server.ports]
        if records := {"SRV": services, "A": ["127.0.0.1"]}.get(kind):
            response.answer.append(dns.rrset.from_text(question.name, 1, "IN", kind, *records))
        sender.sendto(response.to_wire(), self.client_address)


@contextmanager
def running_router(folder, ports, replicas="_http._tcp.replicas.test", edits=()):
    """Yields a client of it. The list `ports` may change while it runs."""
    with ExitStack() as stack:
        names = stack.enter_context(serving(UDPServer(("127.0.0.1", 0), NameServer)))
        names.ports, port = ports, free_port()
        config = (ROUTER / "haproxy.cfg").read_text()
        for old, new in (
            ("0.0.0.0:8000", f"127.0.0.1:{port}"),
            ("parse-resolv-conf", f"nameserver test 127.0.0.1:{names.server_address[1]}"),
            *edits,
        ):
            assert old in config
            config = config.replace(old, new)
        shutil.copytree(ROUTER, folder, dirs_exist_ok=True)
        (folder / "haproxy.cfg").write_text(config)
        command = json.loads((ROUTER / "Dockerfile").read_text().split("ENTRYPOINT")[1])
        environment = {"PATH": os.environ["PATH"], "REPLICAS": replicas}
        log = stack.enter_context((folder / "log").open("w"))
        process = subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log)
        stack.callback(process.wait)
        stack.callback(process.kill)
        router = stack.enter_context(Client(port))
        router.process, router.log = process, (folder / "log").read_text
        wait_until(lambda: process.poll() is not None or reaches(router, len(ports)))
        assert process.poll() is None, router.log()
        yield router
    assert "hush" not in router.log() and "Lua" not in router.log()


def session(name):
    return {"X-Session-ID": f"hush {name}"}


def reaches(router, count):
    """Whether requests reach that many replicas, both with a session and without."""
    start = len(router.log())
    with suppress(httpx.TransportError):
        for number in range(32):
            router.get("/health")
            router.get("/health", headers=session(number))
    lines = [line.split() for line in router.log()[start:].splitlines() if "/health 200" in line]
    return len({words[words.index("200") + 1] for words in lines}) == 2 * count


# With real replicas.


@pytest.fixture(scope="module")
def replicas(tiny, tmp_path_factory):
    logs, environment = tmp_path_factory.mktemp("replicas"), os.environ | {"VLLM_API_KEY": KEY}
    words = "serve", tiny, "--enforce-eager", "--threads", 1, "--served-model-name", "tiny"
    with ExitStack() as stack:
        yield [stack.enter_context(command_server(logs / n, *words, env=environment)) for n in "ab"]


@pytest.fixture(scope="module")
def router(replicas, tmp_path_factory):
    ports = [replica.port for replica in replicas]
    with running_router(tmp_path_factory.mktemp("router"), ports) as router:
        router.headers["Authorization"] = f"Bearer {KEY}"
        yield router


def metrics(replicas, name):
    return [metric(replica, name) for replica in replicas]


TEXT = "hush, " * 20
GENERATING = {
    "/v1/completions": {"prompt": TEXT, "max_tokens": 1},
    CHAT: {"messages": user(TEXT), "max_tokens": 1},
    "/v1/responses": {"input": TEXT, "max_output_tokens": 1},
    "/v1/messages": {"model": "tiny", "messages": user(TEXT), "max_tokens": 1},
}


@pytest.mark.parametrize("path", GENERATING)
def test_a_salt_keeps_tenants_apart(router, replicas, path):
    def hits(salt):
        before = sum(metrics(replicas, "prefix_cache_hits_total"))
        body = GENERATING[path] | {"cache_salt": f"hush {path} {salt}"}
        router.post(path, json=body, headers=session("one replica")).raise_for_status()
        return sum(metrics(replicas, "prefix_cache_hits_total")) - before

    assert [hits(salt) > 0 for salt in "aabb"] == [False, True, False, True]


def test_every_route_gets_the_key(router):
    paths = router.get("/openapi.json").json()["paths"]
    routes = [(method, path) for path in paths for method in paths[path]]
    assert len(routes) > 15
    with Client(router.port) as client:
        for method, path in routes:
            statuses = [
                client.request(method, f"{path}?key=hush", json={}, headers=headers).status_code
                for headers in ({}, {"Authorization": f"Bearer {KEY}"}, {"x-api-key": KEY})
            ]
            is_open = path in ("/health", "/metrics")
            assert [status == 401 for status in statuses] == [not is_open, False, False], path
    assert "POST /tokenize 401" in router.log()


@pytest.mark.parametrize("has_header", [False, True])
def test_conversations_spread_and_each_stays_with_its_prefix(router, replicas, has_header):
    before = metrics(replicas, "request_success_total")
    for number in range(24):
        messages, known = [SYSTEM, *user(f"{has_header} {number} " * 10)], None
        for _ in range(3):
            body = {"messages": messages, "max_tokens": 2}
            reply = router.post(CHAT, json=body, headers=session(number) if has_header else {})
            usage = reply.json()["usage"]
            if known:
                assert usage["prompt_tokens_details"]["cached_tokens"] == known // 32 * 32
            known = usage["prompt_tokens"]
            messages += [REPLY, *user("And?")]
    after = metrics(replicas, "request_success_total")
    assert min(now - then for now, then in zip(after, before, strict=True)) >= 18  # of 72


def test_the_limit_on_bodies_is_the_replicas(router):
    def post(size, **headers):
        body = b'{"prompt": "a"}'.rjust(size)
        headers["content-type"] = "application/json"
        return router.post("/v1/completions", content=body, headers=headers).status_code

    assert [post(MAX_BODY_BYTES), post(MAX_BODY_BYTES + 1)] == [200, 413]
    assert post(MAX_BODY_BYTES, authorization="Bearer wrong") == 401


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_aborts_its_request(router, replicas, stream):
    before = sum(metrics(replicas, "generation_tokens_total"))
    with open_request(router, max_tokens=1000, n=128, stream=stream):
        wait_until(lambda: any(metrics(replicas, "num_requests_running")))
    wait_until(lambda: not any(metrics(replicas, "num_requests_running")))
    assert sum(metrics(replicas, "generation_tokens_total")) - before < 128_000


def test_stopping_a_replica_under_load_fails_no_request(router, replicas):
    """The last test with real replicas, since it leaves only one."""
    stopped, ends = replicas[0], []
    body = {"prompt": "a", "max_tokens": 200, "ignore_eos": True, "temperature": 0}
    expected = router.complete(**body)["choices"][0]["text"]

    def work(number):
        with Client(router.port) as client:
            client.headers.update({"x-api-key": KEY} | (session(number) if number % 2 else {}))
            while not ends or time.monotonic() < ends[0]:
                assert client.complete(**body)["choices"][0]["text"] == expected
                chunks = client.chunks("/v1/completions", **body)
                assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == expected

    with ThreadPoolExecutor(16) as pool:
        done = pool.map(work, range(16))
        try:
            wait_until(lambda: metric(stopped, "num_requests_running"))
            stopped.process.terminate()
            assert stopped.process.wait(30) == 0
        finally:
            ends.append(time.monotonic() + 2)
        list(done)


# With stubs, which show what arrives and let a test choose when and how to reply.


class Stub(BaseHTTPRequestHandler):
    """Gives its port in a header. On /stream, it then sends what is put in `server.events`."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(ConnectionError):  # the router resets connections that it is done with
            super().handle()

    def do_GET(self):
        self.send_response(self.server.status)
        self.send_header("content-length", "0")
        self.end_headers()

    def do_POST(self):
        self.server.last = self.headers, self.rfile.read(int(self.headers["content-length"]))
        if self.server.hangs_up:
            raise ConnectionAbortedError
        time.sleep(float(self.headers.get("x-silence", 0)))
        self.send_response(self.server.status)
        self.send_header("transfer-encoding", "chunked")
        self.send_header("x-port", self.server.server_port)
        self.end_headers()
        while self.path == "/stream" and (event := self.server.events.get(timeout=30)):
            self.wfile.write(b"%x\r\n%s\r\n" % (len(event), event))
        self.wfile.write(b"0\r\n\r\n")

    def log_message(self, *args):
        pass


@contextmanager
def running_stubs(count):
    """Yields them by port."""
    with ExitStack() as stack:
        servers = [ThreadingHTTPServer(("127.0.0.1", 0), Stub) for _ in range(count)]
        for server in servers:
            server.status, server.hangs_up, server.events = 200, False, queue.Queue()
            stack.enter_context(serving(server))
        yield {server.server_port: server for server in servers}


@pytest.fixture(scope="module")
def stubs():
    with running_stubs(2) as stubs:
        yield stubs


@pytest.fixture(scope="module")
def stubbed(stubs, tmp_path_factory):
    with running_router(tmp_path_factory.mktemp("stubbed"), list(stubs)) as router:
        yield router


def port_of(response):
    assert response.status_code == 200
    return int(response.headers["x-port"])


@contextmanager
def open_stream(router, stubs, **request):
    with router.stream("POST", "/stream", **request) as response:
        try:
            yield response
        finally:
            stubs[port_of(response)].events.put(None)


@pytest.mark.parametrize(
    "body",
    [
        b'{ "messages": [{"role":"user", "content":"hush \\u00e9 \xc3\xa9"}], "new": 1.0e0 }',
        b'{"messages": [null, 1, {"content": [null, {"text": {}}]}], "prompt": [1]}',
        b'{"input": "hush", "cache_salt": null}',
        b'{"messages": "hush',
        b"[" * 100_000,
        b"null",
        b"\xff\0hush",
        b"",
        bytes(range(256)) * (MIB // 16),
    ],
    ids=len,
)
def test_bodies_and_headers_pass_unchanged(stubbed, stubs, body):
    sent = {"Host": "Chat.example:81", "Origin": "http://Chat.example:81", "x-long": "hush" * 15000}
    headers, arrived = stubs[port_of(stubbed.post(CHAT, content=body, headers=sent))].last
    assert arrived == body and {name: headers[name] for name in sent} == sent


def parts(text, kind="text", **more):
    return user([{"type": kind, "text": "Shared. "}, {"type": kind, "text": text, **more}])


TURNS = {
    "greeting": lambda text: (
        {"messages": [SYSTEM, REPLY, *user(text)]},
        {"messages": [SYSTEM, REPLY, *user(text), REPLY, *user("And?")]},
    ),
    "messages": lambda text: (
        {"system": "1", "messages": parts(text, cache_control={"type": "ephemeral"})},
        {"system": "2", "messages": [*parts(text), REPLY, *user("And?")]},
    ),
    "responses": lambda text: (
        {"input": text},
        {"input": [*user(text), {"type": "function_call"}, {"type": "function_call_output"}]},
    ),
    "shared first message": lambda text: (
        {"input": [SYSTEM, *user("Shared."), *parts(text, "input_text")]},
        {"input": [SYSTEM, *user("Shared."), *parts(text, "input_text"), REPLY, *user("And?")]},
    ),
    "prompt": lambda text: ({"prompt": text * 200}, {"prompt": text * 200 + "And?"}),
    "salt": lambda text: ({"input": "Hi", "cache_salt": text},) * 2,
}


@pytest.mark.parametrize("kind", TURNS)
def test_a_conversation_is_known_by_its_opening(stubbed, kind):
    firsts, seconds = zip(*(TURNS[kind](f"{kind} {number}") for number in range(8)), strict=True)
    ports = [port_of(stubbed.post(CHAT, json=body)) for body in firsts]
    assert len(set(ports)) == 2
    for body, port in zip(seconds, ports, strict=True):
        assert {port_of(stubbed.post(CHAT, json=body)) for _ in range(2)} == {port}


@pytest.mark.parametrize(("headers", "most"), [({}, range(8, 12)), (session("busy"), [16])])
def test_load_moves_a_conversation_but_not_a_session(stubbed, stubs, headers, most):
    request = {"json": {"messages": user("Hi")}, "headers": headers}
    with ExitStack() as stack:
        streams = [stack.enter_context(open_stream(stubbed, stubs, **request)) for _ in range(16)]
    ports = [port_of(stream) for stream in streams]
    assert len(set(ports[:4])) == 1 and max(Counter(ports).values()) in most


def test_refused_requests_find_the_one_replica_that_is_not_stopping(tmp_path):
    def post(number):
        body = {"messages": user(str(number).ljust(1_000_000 if number < 8 else 1))}
        return port_of(router.post(CHAT, json=body, headers=session(number) if number % 2 else {}))

    with running_stubs(4) as stubs, running_router(tmp_path, list(stubs)) as router:
        kept, *stopping = stubs
        for port in stopping:
            stubs[port].status = 503
        with ThreadPoolExecutor(16) as pool:
            assert set(pool.map(post, range(16))) == {kept}


def test_a_request_that_gets_no_reply_goes_to_another_replica(stubbed, stubs, monkeypatch):
    request = {"json": {}, "headers": session("dropped")}
    first = port_of(stubbed.post(CHAT, **request))
    monkeypatch.setattr(stubs[first], "hangs_up", True)
    assert port_of(stubbed.post(CHAT, **request)) != first


def test_each_event_passes_at_once(stubbed, stubs):
    with open_stream(stubbed, stubs, json={}) as response:
        arrivals, start = response.iter_raw(), time.monotonic()
        for _ in range(20):
            stubs[port_of(response)].events.put(b"data: 1\n\n")
            assert next(arrivals) == b"data: 1\n\n"
        assert time.monotonic() - start < 2  # the kernel would hold each for 0.2 s


def test_silence_outlasts_the_timeouts_for_clients(stubs, tmp_path):
    edits = [
        (f"timeout {name} 60s", f"timeout {name} 300ms") for name in ("client", "http-request")
    ]
    with running_router(tmp_path, list(stubs), edits=edits) as router:
        with open_stream(router, stubs, json={}, headers={"x-silence": "1"}) as response:
            time.sleep(1)
            stubs[port_of(response)].events.put(b"late")
            assert next(response.iter_raw()) == b"late"
        with socket.create_connection(("127.0.0.1", router.port), timeout=5) as stalled:
            stalled.sendall(b"POST / HTTP/1.1\r\n")
            assert b" 408 " in stalled.recv(100)


def test_replicas_come_and_go_with_dns(stubs, tmp_path):
    first, second = stubs
    ports = [first]
    with (
        running_router(tmp_path, ports) as router,
        open_stream(router, stubs, json={}, headers=session("open")) as response,
    ):
        ports.append(second)
        wait_until(lambda: reaches(router, 2))
        ports.remove(first)
        wait_until(lambda: reaches(router, 1))
        assert port_of(router.post(CHAT, json={})) == second
        stubs[first].events.put(b"still open")
        assert next(response.iter_raw()) == b"still open"


def test_a_name_and_port_work_as_compose_gives_them(tmp_path):
    with ExitStack() as stack:
        with running_stubs(1) as (port,):
            router = stack.enter_context(running_router(tmp_path, [port], f"replica:{port}"))
            assert port_of(router.post(CHAT, json={})) == port
        wait_until(lambda: "conversations has no server available" in router.log())
        assert "no replica" in router.refusal(CHAT, 503)["message"]
