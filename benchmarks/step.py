"""Where a replayed step's time goes, and how much of it more cores could not shorten.

It serves MODEL in this process, and times streamed requests from another. Run it as
`python -m benchmarks.step MODEL --enforce-eager`, with any flags of `serve`.
"""

import json
import subprocess
import sys
import threading
import time
from collections import Counter
from dataclasses import replace
from typing import Any

from corelm.configs.machine import Machine
from corelm.server.api.http.service import Service
from corelm.server.api.http.transport.listener import bind_tcp
from corelm.server.api.server import Server
from corelm.server.cli.flags import engine_config, parse_flags
from corelm.server.cli.serve import api_config, serve_parser
from corelm.server.engine.worker import EngineWorker

WARM_STEPS, STEPS, CORES = 20, 200, 16
SAMPLINGS = {
    "greedy": {"temperature": 0},
    "sampled": {"temperature": 0.7, "top_p": 0.9, "top_k": 0},
}
# It reads seldom, because it shares the cores with the server.
CLIENT = """
import sys, time, urllib.request as http
request = http.Request(sys.argv[1], sys.argv[2].encode(), {"content-type": "application/json"})
for reply in [http.urlopen(request) for _ in range(int(sys.argv[3]))]:
    while reply.fp.read1(1 << 20):
        time.sleep(0.05)
"""


def totals(worker: EngineWorker, loop: threading.Thread) -> Counter[str]:
    """Seconds so far."""
    engine = worker.engine
    assert engine.runner.replayer and loop.ident
    seconds = {"wall": time.perf_counter()}
    seconds["HTTP"] = time.clock_gettime(time.pthread_getcpuclockid(loop.ident))
    total: Any = Counter(seconds)
    for recording, _ in engine.runner.replayer.recordings.values():
        for program in recording.programs:
            for name, spent, parallel in engine.team.kernels.program_times(program):
                total.update({name: spent, "kernels": spent, "parallel": parallel})
                total[f"serial {name}"] += spent - parallel
    return total


def measure(worker: EngineWorker, loop: threading.Thread, command: list[str], streams: int) -> Any:
    """Milliseconds in each of the steps that decode every stream."""
    step, marks, count = worker.engine.step, [], 0

    def counted_step() -> Any:
        nonlocal count
        events = step()
        count += len(events) == streams
        if count == WARM_STEPS + STEPS * len(marks):
            marks.append(totals(worker, loop))
        return events

    vars(worker.engine)["step"] = counted_step
    subprocess.run([*command, str(streams)], check=True)
    del vars(worker.engine)["step"]
    return {name: (marks[1][name] - marks[0][name]) * 1e3 / STEPS for name in marks[1]}


def report(title: str, spent: dict[str, float], threads: int) -> None:
    wall, parallel, http, kernels = map(spent.pop, ("wall", "parallel", "HTTP", "kernels"))
    serial = wall - parallel
    speed_up = (serial + parallel * threads) / (serial + parallel * threads / CORES)
    print(f"{title}: a step takes {wall:.2f} ms, and {serial:.2f} are outside parallel work.")
    print(f"  That allows {CORES} cores {speed_up:.1f} times the speed of one.")
    print(
        f"  Python between steps: {wall - kernels:.2f}. The HTTP thread, beside them: {http:.2f}."
    )
    for name in sorted(spent, key=lambda name: -spent[name]):
        if not name.startswith("serial") and spent[name]:
            print(f"  {name:20}{spent[name]:8.3f}, serial {spent[f'serial {name}']:.3f}")


def main() -> None:
    flags = parse_flags(serve_parser(), sys.argv[1:])
    flags.threads = flags.threads or Machine().threads()  # a fixed number, which no tuner lowers
    worker, listener = (
        EngineWorker(replace(engine_config(flags), prompt_lookup=False)),
        bind_tcp("127.0.0.1", 0),
    )
    listener.listen()
    server = Server(Service(worker, api_config(flags)))
    loop = threading.Thread(target=server.run, args=[[listener]], daemon=True)
    loop.start()
    worker.engine.team.kernels.set_timing(True)
    url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1/completions"
    body = {
        "prompt": [1000],
        "max_tokens": 3 * WARM_STEPS + STEPS,
        "ignore_eos": True,
        "stream": True,
    }
    for streams in (1, 16):
        for name, sampling in SAMPLINGS.items():
            command = [sys.executable, "-c", CLIENT, url, json.dumps(body | sampling)]
            spent = measure(worker, loop, command, streams)
            report(f"Streams: {streams}, {name}", spent, worker.engine.team.size)


if __name__ == "__main__":
    main()
