"""Speed with one thread at half speed, as on a laptop's slow core, over that with none slowed.

Run it as `python -m benchmarks.slow_core MODEL`, with any flags of `serve`. The last thread waits
after each task for as long as the task took. With two threads, the ratio can reach 0.75.
"""

import statistics
import sys
import time
from dataclasses import replace

from benchmarks.race import decode, prefill
from corelm import SamplingParams
from corelm.server.cli.flags import engine_config, parse_flags
from corelm.server.cli.serve import serve_parser
from corelm.server.engine.engine import Engine

ROUNDS = 5


def main() -> None:
    settings = engine_config(parse_flags(serve_parser(), sys.argv[1:]))
    engine = Engine(replace(settings, prompt_lookup=False), may_pin=True)

    def complete(ids: list[int], new_tokens: int) -> float:
        params = SamplingParams(max_tokens=new_tokens, temperature=0, ignore_eos=True)
        start = time.perf_counter()
        engine.add(engine.validator.request([ids], params))
        while not engine.is_idle:
            engine.step()
        return time.perf_counter() - start

    for workload in (decode, prefill):
        ratios = []
        for _ in range(ROUNDS):
            speeds = []
            for thread in (engine.team.size - 1, -1):
                engine.team.kernels.set_slow_thread(thread)
                speeds.append(workload(complete))
            ratios.append(speeds[0] / speeds[1])
        print(f"{workload.__name__}: {statistics.median(ratios):.2f}")


if __name__ == "__main__":
    main()
