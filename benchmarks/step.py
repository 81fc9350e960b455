"""Where an eager decode step's time goes, and what the head's search saves on real text.

Run it as `python -m benchmarks.step MODEL`.
"""

import argparse
import statistics
import time
from collections import Counter
from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch

from corelm import LLM, SamplingParams
from corelm.model.run.batch import Chunk, flatten
from corelm.ops.runtime.isa import choose_level
from tests.texts import prose_windows

STEPS = 100


def time_kernels(spent: Counter[str]) -> None:
    """Must run before a model is built. The timers' own cost counts as Python's."""

    def timed(name: str, kernel: Callable[..., None]) -> Callable[..., None]:
        def call(*args: Any) -> None:
            start = time.perf_counter_ns()
            kernel(*args)
            spent[name] += time.perf_counter_ns() - start

        return call

    module = import_module(f"corelm._kernels_{choose_level('auto')}")
    for name in (*module.signatures, "top_logits", "rescore_logits"):
        setattr(module, name, timed(name, getattr(module, name)))


def print_step(llm: LLM, spent: Counter[str]) -> None:
    spent.clear()
    start = time.perf_counter_ns()
    llm.generate([1], SamplingParams(temperature=0, max_tokens=STEPS, ignore_eos=True))
    total = time.perf_counter_ns() - start
    print(f"A step takes {total / STEPS / 1e6:.1f} ms")
    for name, part in [*spent.most_common(), ("Python and dispatch", total - spent.total())]:
        print(f"  {name:22}{part / total:6.1%}")


@torch.inference_mode()
def print_head(llm: LLM, tokens: list[int]) -> None:
    model = llm._engine.runner.model
    hidden = model(*flatten([Chunk(tokens, 0, range(len(tokens)), len(tokens))]))
    times: dict[int, list[float]] = {0: [], 1: [], 20: []}
    for row in hidden.split(1):
        for top_k, samples in times.items():
            model(*flatten([Chunk([1], 0, [0], 1)]))  # pushes the head out of the caches
            start = time.perf_counter()
            model.lm_head(row, top_k)
            samples.append(time.perf_counter() - start)
    for top_k, samples in times.items():
        name = f"top {top_k}" if top_k else "in full"
        print(f"The head, {name}: {statistics.mean(samples) * 1e3:.2f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--quantization")
    args = parser.parse_args()
    spent: Counter[str] = Counter()
    time_kernels(spent)
    llm = LLM(args.model, enforce_eager=True, max_model_len=256, quantization=args.quantization)
    print_step(llm, spent)
    if not args.quantization:
        print_head(llm, prose_windows(args.model, 64)[0])


if __name__ == "__main__":
    main()
