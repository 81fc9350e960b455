"""`corelm serve`."""

import argparse
import gc
import json
import os
import resource
import signal
from collections.abc import Sequence
from pathlib import Path

from corelm.configs.api import ApiConfig
from corelm.configs.errors import StartError
from corelm.server.api.http.listener import bind_tcp, bind_unix, check_tls
from corelm.server.chat.dialect import Dialect
from corelm.server.cli.flags import (
    Parser,
    engine_config,
    engine_parser,
    given_fields,
    json_object,
    parse_flags,
)


def main(argv: Sequence[str]) -> None:
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))  # until there are requests to finish
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # one for each client
    flags = parse_flags(serve_parser(), argv)
    engine_settings, settings = engine_config(flags), api_config(flags)
    listener = bind_unix(Path(flags.uds)) if flags.uds else bind_tcp(flags.host, flags.port)

    gc.disable()  # starting makes many objects and little garbage
    from corelm.server.api.server import run_server
    from corelm.server.api.service import Service
    from corelm.server.engine.worker import EngineWorker

    worker = EngineWorker(engine_settings)
    gc.freeze()  # a full collection over torch's objects would pause every stream
    gc.enable()
    run_server(Service(worker, settings), listener)
    os._exit(worker.has_failed)  # waits for no thread that a step or a grammar still keeps busy


def serve_parser() -> Parser:
    parser = engine_parser(
        "serve", "Serve a model with OpenAI's API. docs/api.md has vLLM's other flags."
    )
    switch = argparse.BooleanOptionalAction
    add = parser.add_argument_group("HTTP").add_argument
    add("--host", default="127.0.0.1", help="default: 127.0.0.1, this machine only")
    add("--port", type=int, default=8000, help="default: 8000")
    add("--uds", metavar="PATH", help="a Unix socket, in place of host and port")
    add("--served-model-name", nargs="+", metavar="NAME", help="default: the model as typed")
    add("--api-key", nargs="+", metavar="KEY", help="needed on all but /, /health and /metrics")
    add("--allowed-origins", type=_names, metavar="JSON", help="a list, for CORS; default: none")
    add("--allowed-methods", type=_names, metavar="JSON", help="for CORS; default: all")
    add("--allowed-headers", type=_names, metavar="JSON", help="for CORS; default: all")
    add("--allow-credentials", action=switch, help="for CORS")
    add("--root-path", metavar="PATH", help="the prefix that a proxy strips")
    add("--ssl-certfile", metavar="FILE")
    add("--ssl-keyfile", metavar="FILE")
    add("--ssl-ca-certs", metavar="FILE", help="who may sign clients' certificates")
    add("--ssl-cert-reqs", type=int, choices=[0, 1, 2], help="2 requires a client certificate")
    add("--ssl-ciphers", metavar="LIST", help="in OpenSSL's format")
    add("--max-num-queued-reqs", type=int, metavar="N", help="open at once; default: 4096")
    add("--shutdown-timeout", type=float, metavar="SECONDS", help="after SIGTERM; default: 25")
    add("--uvicorn-log-level", choices=["critical", "error", "warning", "info", "debug", "trace"])
    add("--disable-uvicorn-access-log", action=switch)
    add("--enable-request-id-headers", action=switch, help="answer with X-Request-Id")
    add("--enable-force-include-usage", action=switch, help="put usage on every chunk")
    add("--return-tokens-as-token-ids", action=switch, help="write token_id:N in logprobs")

    add = parser.add_argument_group("chat").add_argument
    add("--chat-template", type=_template, metavar="FILE", help="or the template itself")
    add("--default-chat-template-kwargs", type=json_object, metavar="JSON")
    add("--response-role", metavar="ROLE", help="default: assistant")
    add("--reasoning-parser", metavar="NAME", help="qwen3 or deepseek_r1; default: by the template")
    add(
        "--tool-call-parser",
        metavar="NAME",
        help="hermes, llama3_json, qwen3_xml or qwen3_coder; default: by the template",
    )
    return parser


def api_config(flags: argparse.Namespace) -> ApiConfig:
    """Finds what it can of bad settings before the model loads."""
    settings = ApiConfig(**given_fields(ApiConfig, flags))
    Dialect.of("", settings)
    if not all(key.strip() for key in settings.api_key):
        raise StartError("--api-key or VLLM_API_KEY is empty: give a key, or leave it unset")
    if settings.max_num_queued_reqs < 1:
        raise StartError("--max-num-queued-reqs must be at least 1")
    if not settings.shutdown_timeout >= 0:
        raise StartError("--shutdown-timeout must be at least 0")
    tls = [value for name, value in vars(settings).items() if name.startswith("ssl_")]
    if any(value not in (None, 0) for value in tls):  # an empty file name asks for TLS too
        check_tls(settings)
    return settings


def _names(text: str) -> list[str]:
    names = json.loads(text) if text.lstrip().startswith("[") else text.split(",")
    return [str(name).strip() for name in names]


def _template(text: str) -> str:
    try:
        return text if "{%" in text or "{{" in text else Path(text).read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise argparse.ArgumentTypeError(f"cannot read {text}: {error}") from error
