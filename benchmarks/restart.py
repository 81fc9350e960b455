"""The prefix cache on disk: the first token after a restart, and what saving costs.

    python -m benchmarks.restart MODEL --enforce-eager -q int8 --kv-cache-dtype int8

It starts `serve` with those flags, with and without --prefix-cache-dir, on random token ids.
Neither server is ever idle while saving is timed. Signals make them take short turns at the cores,
so that both meet the same host.
"""

import argparse
import json
import os
import shlex
import signal
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle
from pathlib import Path

from benchmarks.race import client, prompt, running
from corelm.server.engine.disk.writer import MOST_DELAY_SECONDS

WORKLOADS = {"prefill": (1024, 1), "decode": (32, 64)}  # tokens of a prompt, and of its reply
CLIENTS, TURN_SECONDS = 2, 0.5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--restarts", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=120, help="of each load; 0 for none")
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
            running(plain, Path(folder, "plain.log")) as without,
            running(with_disk, Path(folder, "log")) as saving,
        ):
            for name, sizes in WORKLOADS.items() if args.seconds else ():
                expected, speed = _speeds_under_load([without, saving], sizes, args.seconds)
                print(json.dumps({name: round(speed / expected, 3)}), flush=True)


def _speeds_under_load(
    servers: list[tuple[str, int]], sizes: tuple[int, int], seconds: float
) -> list[float]:
    """Requests for each second of a server's own turns, from when saving can wait no longer."""
    start = time.monotonic() + MOST_DELAY_SECONDS
    own_time = dict.fromkeys(servers, 0.0)
    ends: dict[tuple[str, int], list[float]] = {server: [] for server in servers}

    def keep_busy(server: tuple[str, int]) -> None:
        complete = client(server[0])
        while time.monotonic() < start + seconds:
            complete(prompt(sizes[0]), sizes[1])
            if start < time.monotonic() < start + seconds:
                ends[server].append(own_time[server] + time.monotonic() - turn_start)

    with ThreadPoolExecutor(CLIENTS * len(servers)) as pool:
        turn_start, turns = time.monotonic(), cycle(servers)
        loads = [pool.submit(keep_busy, server) for server in servers * CLIENTS]
        while not all(load.done() for load in loads):
            active, turn_start = next(turns), time.monotonic()
            for server in servers:
                os.killpg(server[1], signal.SIGCONT if server is active else signal.SIGSTOP)
            time.sleep(TURN_SECONDS)
            own_time[active] += time.monotonic() - turn_start
    return [1 / statistics.linear_regression(range(len(own)), own).slope for own in ends.values()]


if __name__ == "__main__":
    main()
