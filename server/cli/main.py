"""The `corelm` and `serve` commands. Nothing here imports torch until a command needs it."""

import ctypes
import logging
import os
import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from importlib.metadata import version

from corelm.configs.errors import StartError
from corelm.server.cli.flags import Parser

M_ARENA_MAX = -8  # from glibc's malloc.h
# Each module has main(argv).
COMMANDS = {
    "serve": ("corelm.server.cli.serve", "answer OpenAI requests over HTTP"),
    "bench": ("corelm.server.cli.bench", "measure a model's speed on this machine"),
    "check": ("corelm.server.cli.check", "find out why a model talks gibberish"),
    "quantize": ("corelm.server.cli.quantize", "write a model in 4 or 5 bits, with calibration"),
    "run-batch": ("corelm.server.cli.run_batch", "answer a file of requests, without a server"),
    "cache": ("corelm.server.cli.cache", "list or clear the prepared weights"),
    "chat": ("corelm.server.cli.chat", "talk to a running server"),
}


def main(argv: Sequence[str] | None = None) -> None:
    argv = sys.argv[1:] if argv is None else argv
    parser = Parser(prog="corelm", description="A small, fast LLM inference server for CPUs.")
    parser.add_argument("--version", action="version", version=version("corelm"))
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (_, summary) in COMMANDS.items():
        commands.add_parser(name, help=summary)
    _prepare_process()
    try:
        module, _ = COMMANDS[parser.parse_args(argv[:1]).command]
        command: Callable[[Sequence[str]], None] = import_module(module).main
        command(argv[1:])
    except StartError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        os._exit(130)  # the engine's thread may be in the middle of loading


def serve_main() -> None:
    main(["serve", *sys.argv[1:]])


def _prepare_process() -> None:
    # OpenMP's threads spin between the kernels of a step, then sleep. Set before torch loads.
    os.environ.setdefault("GOMP_SPINCOUNT", "30000")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    # The engine takes the GIL back after every kernel, and may wait this long each time.
    sys.setswitchinterval(0.0002)
    # By default each thread may get its own malloc arena, and their fragmentation adds up.
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(M_ARENA_MAX, 4)
    logging.basicConfig(format="%(levelname)s %(asctime)s %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("corelm").setLevel(logging.INFO)
