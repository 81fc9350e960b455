#!/usr/bin/env python3
"""The share of its speed that a server keeps beside one busy process.

crowded.py 'serve DIR --enforce-eager --port {port}'
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from race import run_workload, running

WORKLOADS = ["decode", "prefill", "batch:16:16:32"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    shares: dict[str, list[float]] = {name: [] for name in WORKLOADS}
    with tempfile.NamedTemporaryFile() as log, running(args.command, Path(log.name)) as (base, _):
        for _ in range(args.rounds):
            run_workload("prefill", base), run_workload("decode", base)  # time to recover
            alone = {name: run_workload(name, base) for name in WORKLOADS}
            busy = subprocess.Popen([sys.executable, "-c", "while True: pass"])
            try:
                for name in WORKLOADS:
                    shares[name].append(run_workload(name, base) / alone[name])
            finally:
                busy.kill()
    for name, samples in shares.items():
        print(f"{name}: {statistics.median(samples):.0%}")


if __name__ == "__main__":
    main()
