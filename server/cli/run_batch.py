"""`corelm run-batch`."""

import asyncio
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from corelm.configs.api import ApiConfig
from corelm.configs.chat import ChatConfig
from corelm.configs.engine import EngineConfig
from corelm.configs.errors import StartError
from corelm.server.api.batch.files import Line, ResultFile, read_lines
from corelm.server.chat.parsers.registry import check_parser_names
from corelm.server.cli.flags import engine_config, engine_parser, given_fields, parse_flags


def main(argv: Sequence[str]) -> None:
    about = "Answer a file in OpenAI's batch format. Run it again to go on where it stopped."
    parser = engine_parser("corelm run-batch", about, serves=True)
    add = parser.add_argument
    add("--input-file", "-i", type=Path, required=True, metavar="FILE", help="a request a line")
    add("--output-file", "-o", type=Path, required=True, metavar="FILE", help="a result a line")
    parser.add_settings("chat", ChatConfig)
    flags = parse_flags(parser, argv)
    settings, chat = engine_config(flags), ChatConfig(**given_fields(ChatConfig, flags))
    check_parser_names(chat)
    if not flags.input_file.is_file():
        raise StartError(f"{flags.input_file} is not a file: save the requests in one")
    try:
        with ResultFile(flags.output_file) as results:
            total = sum(1 for _ in results.unanswered(read_lines(flags.input_file)))
            lines = results.unanswered(read_lines(flags.input_file))
            failed = _answer(settings, ApiConfig(chat=chat), lines, total, results) if total else 0
    except OSError as error:
        raise StartError(f"{error}: check the paths, and that the disk has room") from error
    print(
        f"Wrote {total} results to {flags.output_file}, of which {failed} are errors. "
        f"It held {results.earlier} before.",
        file=sys.stderr,
    )


def _answer(
    settings: EngineConfig, api: ApiConfig, lines: Iterator[Line], total: int, results: ResultFile
) -> int:
    from corelm.server.api.batch.run import run_batch
    from corelm.server.api.http.service import Service
    from corelm.server.engine.worker import EngineWorker

    worker = EngineWorker(settings)
    failed = asyncio.run(run_batch(Service(worker, api), lines, total, results))
    worker.stop()
    return failed
