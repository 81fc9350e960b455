"""`corelm bench`."""

from collections.abc import Sequence

from corelm.configs.errors import StartError
from corelm.configs.flag_values import size
from corelm.server.cli.flags import engine_config, engine_parser, parse_flags


def main(argv: Sequence[str]) -> None:
    parser = engine_parser("corelm bench", "Measure a model's speed on this machine.")
    add = parser.add_argument_group("workloads").add_argument
    add("--context", type=size, default=4000, metavar="N", help="the long prompt; default: 4000")
    add("--clients", type=int, default=16, metavar="N", help="in the batch; default: 16")
    flags = parse_flags(parser, argv)
    if min(flags.context, flags.clients) < 1:
        raise StartError("--context and --clients must be at least 1")

    from corelm.server.cli.workloads import Bench
    from corelm.server.engine.engine import Engine

    for name, figure in Bench(Engine(engine_config(flags))).run(flags.context, flags.clients):
        print(f"{name:50}{figure}")
