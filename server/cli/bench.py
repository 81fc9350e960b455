"""`corelm bench`."""

from argparse import ArgumentTypeError
from collections.abc import Sequence
from dataclasses import replace

from corelm.configs.errors import StartError
from corelm.configs.flag_values import size
from corelm.server.cli.flags import engine_config, engine_parser, parse_flags

MOST_THREADS = 1024


def main(argv: Sequence[str]) -> None:
    parser = engine_parser("corelm bench", "Measure a model's speed on this machine.")
    add = parser.add_argument_group("workloads").add_argument
    add("--context", type=size, default=4000, metavar="N", help="the long prompt; default: 4000")
    add("--clients", type=int, default=16, metavar="N", help="in the batch; default: 16")
    about = "one table over these thread counts, as 1,4,16; default: doubling, up to all"
    add("--sweep-threads", nargs="?", const=[], type=_counts, metavar="LIST", help=about)
    flags = parse_flags(parser, argv)
    if min(flags.context, flags.clients) < 1:
        raise StartError("--context and --clients must be at least 1")

    from corelm.server.cli.workloads import Bench
    from corelm.server.engine.engine import Engine

    # Replies to random prompts repeat themselves, so prompt lookup would flatter the figures.
    settings = replace(engine_config(flags), prompt_lookup=bool(flags.speculative_config))
    bench = Bench(Engine(settings, may_pin=True))
    bench.engine.prepared.finish()  # else the writing would be timed too
    if flags.sweep_threads is not None:
        for line in bench.sweep(flags.sweep_threads, flags.clients):
            print(line, flush=True)
        return
    for name, figure in bench.run(flags.context, flags.clients):
        print(f"{name:50}{figure}")


def _counts(text: str) -> list[int]:
    parts = text.replace(",", " ").split()
    if not (parts and all(part.isdecimal() and 1 <= int(part) <= MOST_THREADS for part in parts)):
        raise ArgumentTypeError(f"give thread counts from 1 to {MOST_THREADS}, as in 1,4,16")
    return [*map(int, parts)]
