"""`corelm serve`."""

import argparse
import gc
import os
import resource
import signal
from collections.abc import Sequence

from corelm.configs.api import ApiConfig
from corelm.configs.chat import ChatConfig
from corelm.model.prepared.cache import PreparedCache
from corelm.server.api.http.transport.listener import bind_tcp
from corelm.server.api.http.transport.tls import check_tls
from corelm.server.api.http.transport.unix_socket import bind_unix
from corelm.server.chat.parsers.registry import check_parser_names
from corelm.server.cli.flags import Parser, engine_config, engine_parser, given_fields, parse_flags


def main(argv: Sequence[str]) -> None:
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))  # the server replaces this handler
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # each client takes one
    flags = parse_flags(serve_parser(), argv)
    engine_settings, settings = engine_config(flags), api_config(flags)
    listener = bind_unix(settings.uds) if settings.uds else bind_tcp(settings.host, settings.port)

    gc.disable()  # the start makes many objects and little garbage
    prepared = PreparedCache(engine_settings).read_ahead()  # while torch is imported
    from corelm.server.api.http.service import Service
    from corelm.server.api.server import run_server
    from corelm.server.engine.worker import EngineWorker

    worker = EngineWorker(engine_settings, prepared)
    gc.freeze()  # a full collection over torch's objects would pause every stream
    gc.enable()
    run_server(Service(worker, settings), listener)
    if worker.engine.disk:
        worker.engine.disk.finish()
    prepared.finish()
    os._exit(worker.has_failed)  # does not wait for threads that are still in a step or a grammar


def serve_parser() -> Parser:
    about = "Serve a model with OpenAI's API. docs/api.md has the parsers and vLLM's other flags."
    parser = engine_parser("serve", about, serves=True)
    parser.add_settings("HTTP", ApiConfig)
    parser.add_settings("chat", ChatConfig)
    return parser


def api_config(flags: argparse.Namespace) -> ApiConfig:
    """Checks as much as it can now, so that a mistake is reported before the model loads."""
    chat = ChatConfig(**given_fields(ChatConfig, flags))
    if chat.reasoning_parser or chat.tool_call_parser:
        check_parser_names(chat)
    settings = ApiConfig(**given_fields(ApiConfig, flags), chat=chat)
    check_tls(settings)
    return settings
