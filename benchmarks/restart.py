"""The prefix cache on disk: the first token after a restart, and what saving costs.

    python -m benchmarks.restart MODEL --enforce-eager -q int8 --kv-cache-dtype int8

It starts `serve` with those flags, with and without --prefix-cache-dir, on random token ids.
"""

import argparse
import json
import shlex
import statistics
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.race import client, prompt, run_workload, running

WORKLOADS = ["prefill", "decode"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--restarts", type=int, default=3)
    parser.add_argument("--rounds", type=int, default=9, help="of prefill and decode; 0 for none")
    parser.add_argument("--pause", type=float, default=0.5, help="seconds after each round")
    args, flags = parser.parse_known_args()
    serve = [str(Path(sys.executable).with_name("serve")), *flags, "--no-prompt-lookup"]
    plain, ids = f"{shlex.join(serve)} --port {{port}}", prompt(args.tokens)
    with tempfile.TemporaryDirectory() as folder:
        with_disk, seconds = f"{plain} --prefix-cache-dir {folder}/prefixes", []
        for _ in range(1 + args.restarts):
            with running(with_disk, Path(folder, "log")) as (base, _):
                seconds.append(round(client(base)(ids, 1), 3))
        cold, *warm = seconds
        sooner = round(cold / statistics.median(warm), 1)
        print(json.dumps({"cold_s": cold, "restarted_s": warm, "sooner": sooner}), flush=True)
        with (
            running(plain, Path(folder, "plain.log")) as (without, _),
            running(with_disk, Path(folder, "log")) as (saving, _),
        ):
            for name in WORKLOADS if args.rounds else ():
                ratios = [_ratio(name, saving, without, args.pause) for _ in range(args.rounds)]
                print(json.dumps({name: round(statistics.median(ratios), 3)}), flush=True)


def _ratio(workload: str, saving: str, without: str, pause: float) -> float:
    expected, speed = (run_workload(workload, base) for base in (without, saving))
    time.sleep(pause)
    return speed / expected


if __name__ == "__main__":
    main()
