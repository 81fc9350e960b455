"""`corelm run-batch`."""

import asyncio
import logging
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from corelm.configs.api import ApiConfig
from corelm.configs.chat import ChatConfig
from corelm.configs.engine import EngineConfig
from corelm.configs.errors import StartError
from corelm.server.api.batch.requests import Line, fault_of_whole_file, read_lines
from corelm.server.api.batch.results import ResultFile, open_results
from corelm.server.chat.parsers.registry import check_parser_names
from corelm.server.cli.flags import engine_config, engine_parser, given_fields, parse_flags

logger = logging.getLogger(__name__)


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

    from corelm.model.load.fingerprint import model_fingerprint

    source, target = flags.input_file, flags.output_file
    try:
        if fault := fault_of_whole_file(source):
            if not (target.exists() and target.stat().st_size):
                raise StartError(fault)
            logger.warning("%s.", fault)  # a run that has begun can always be finished
        fingerprint = model_fingerprint(settings, chat)
        with open_results(target, fingerprint, settings.model_names) as results:
            total = sum(1 for _ in results.unanswered(read_lines(source)))
            lines, api = results.unanswered(read_lines(source)), ApiConfig(chat=chat)
            failed, first_error = (
                _answer(settings, api, lines, total, results) if total else (0, "")
            )
    except OSError as error:
        raise StartError(f"{error}: check the paths, and that the disk has room") from error
    print(f"Wrote {total} results to {target}. It held {results.earlier} before.", file=sys.stderr)
    if failed:
        raise StartError(
            f"{failed} lines failed, and a rerun tries them again. First: {first_error!r}"
        )


def _answer(
    settings: EngineConfig, api: ApiConfig, lines: Iterator[Line], total: int, results: ResultFile
) -> tuple[int, str]:
    from corelm.server.api.batch.run import run_batch
    from corelm.server.api.http.service import Service
    from corelm.server.engine.worker import EngineWorker

    worker = EngineWorker(settings)
    failures = asyncio.run(run_batch(Service(worker, api), lines, total, results))
    worker.stop()
    return failures
