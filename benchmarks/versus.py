"""Races corelm against your own llama-server on one GGUF file, at each number of threads.

    python -m benchmarks.versus FILE.gguf --llama-server PATH

It prints one table, in tokens a second. Both servers listen only on 127.0.0.1.
"""

import argparse
import shlex
import shutil
import sys
import tempfile
from pathlib import Path

from benchmarks.race import race
from corelm.configs.machine import Machine

WORKLOADS = ["decode", "prefill", "batch"]
OURS = "--enforce-eager --kv-cache-dtype int8 --max-model-len 4096 --no-prompt-lookup"
THEIRS = "-c 6144 -np 16 --kv-unified --cache-ram 0"


def main() -> None:
    cores = Machine().threads()
    counts = sorted({cores, *(2**power for power in range(cores.bit_length()))})
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file")
    parser.add_argument("--llama-server", default="llama-server", metavar="PATH")
    parser.add_argument("--llama-flags", default=THEIRS, help="default: %(default)s")
    parser.add_argument(
        "--threads", type=int, nargs="+", default=counts, help="default: %(default)s"
    )
    parser.add_argument("--rounds", type=int, default=3, help="the median is reported")
    args = parser.parse_args()
    if not shutil.which(args.llama_server):
        parser.error(f"there is no program {args.llama_server}: give its path in --llama-server")
    ours = shlex.join([str(Path(sys.executable).with_name("serve")), args.file])
    theirs = shlex.join([args.llama_server, "-m", args.file, "--host", "127.0.0.1"])
    logs = Path(tempfile.mkdtemp(prefix="corelm-race-"))
    print("| Threads | Workload | corelm | llama-server | Ratio |\n|---|---|---|---|---|")
    for count in args.threads:
        threads = "" if count == cores else f"--threads {count}"  # only its default is pinned
        commands = {
            "corelm": f"{ours} {OURS} {threads} --port {{port}}",
            "llama-server": f"{theirs} {args.llama_flags} -t {count} --port {{port}}",
        }
        try:
            figures = race(commands, WORKLOADS, args.rounds, logs)
        except RuntimeError as error:
            sys.exit(f"error: {error}")
        for workload in WORKLOADS:
            us, them = (own[workload] for own in figures.values())
            print(f"| {count} | {workload} | {us:.1f} | {them:.1f} | {us / them:.2f} |", flush=True)


if __name__ == "__main__":
    main()
