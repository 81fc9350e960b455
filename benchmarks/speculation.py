#!/usr/bin/env python3
"""Decode speed with speculation over speed without it, on prose, code and chat.

speculation.py MODEL '{"model": "DRAFT", "quantization": "int8"}' '{"quantization": "int4"}'

It needs a trained chat model. The engines must give the same tokens. They take turns within each
reply, so that a drift in the machine's speed slows them all alike.
"""

import argparse
import json
import statistics
import time
from dataclasses import replace

from race_on_text import QUESTIONS
from transformers import AutoTokenizer

from corelm import LLM, SamplingParams
from corelm.model.run.batch import Chunk
from corelm.model.run.runner import Job
from corelm.model.sampling.sampler import Sampler

CLIENTS = 16
TURN = 16  # tokens


class Replies:
    """One engine's replies to a request, and the seconds that they took after the prefill."""

    def __init__(self, llm: LLM, prompts: list[list[int]], params: SamplingParams) -> None:
        self.engine = llm._engine
        self.tokens: list[list[int]] = [[] for _ in range(len(prompts) * params.n)]
        self.engine.add(self.engine.validator.request(prompts, params))
        while not all(self.tokens):
            self._step()
        self.untimed, self.seconds = self.count, 0.0

    @property
    def count(self) -> int:
        return sum(map(len, self.tokens))

    @property
    def speed(self) -> float:
        return (self.count - self.untimed) / self.seconds

    def advance_to(self, count: int) -> None:
        start = time.perf_counter()
        while self.count < count and not self.engine.is_idle:
            self._step()
        self.seconds += time.perf_counter() - start

    def _step(self) -> None:
        for event in self.engine.step():
            self.tokens[event.choice] += event.token_ids


def race(
    name: str, llms: list[LLM], prompts: list[list[int]], params: SamplingParams
) -> list[float]:
    """The speed of each later engine over the first one's."""
    plain, *others = racers = [Replies(llm, prompts, params) for llm in llms]
    while not all(racer.engine.is_idle for racer in racers):
        goal = min(racer.count for racer in racers if not racer.engine.is_idle) + TURN
        for racer in racers:
            racer.advance_to(goal)
    assert all(other.tokens == plain.tokens for other in others)
    ratios = [other.speed / plain.speed for other in others]
    print(
        f"{name}: {plain.speed:.1f} tokens/s without;", *(f"{r:.2f}x" for r in ratios), flush=True
    )
    return ratios


def print_rows(llm: LLM) -> None:
    """What checking a draft costs."""
    times: dict[int, list[float]] = {rows: [] for rows in (1, 2, 3, 4, 6, 8)}
    sampler = Sampler(SamplingParams(temperature=0), [], 0, 0)
    for rows, samples in [*times.items()] * 15:
        tokens = [*range(1000, 1000 + rows)]
        job = Job(Chunk(tokens, 0, [0], rows), sampler, draft=tokens[1:], allowed=[None] * rows)
        start = time.perf_counter()
        llm._engine.runner.run([job])
        samples.append(time.perf_counter() - start)
    one = statistics.median(times[1])
    ratios = (f"{rows}: {statistics.median(times[rows]) / one:.2f}" for rows in times)
    print(f"One row takes {one * 1e3:.1f} ms. Over that, by rows:", *ratios, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("configs", nargs="*", type=json.loads, help="as --speculative-config")
    parser.add_argument("--quantization")
    parser.add_argument("--isa", default="auto")
    parser.add_argument("--tokens", type=int, default=192)
    parser.add_argument("--batch", action="store_true", help=f"also with {CLIENTS} clients")
    args = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    settings = {"quantization": args.quantization, "isa": args.isa, "max_model_len": 1024}
    llms = [
        LLM(
            args.model,
            enforce_eager=True,
            speculative_config=config,
            prompt_lookup=bool(config),
            **settings,
        )
        for config in (None, *args.configs)
    ]
    print_rows(llms[0])
    if not args.configs:
        return
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS.values()]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    for temperature in (0, 0.7):
        params = SamplingParams(max_tokens=args.tokens, temperature=temperature, seed=0)
        for llm in llms:  # an engine records its step when it first decodes
            llm.generate([prompts[0][:4]], replace(params, max_tokens=4), use_tqdm=False)
        ratios = [
            race(name, llms, [prompt], params)
            for name, prompt in zip(QUESTIONS, prompts, strict=True)
        ]
        means = map(statistics.geometric_mean, zip(*ratios, strict=True))
        print(f"Mean at temperature {temperature}:", *(f"{mean:.2f}x" for mean in means))
    if args.batch:
        batch = replace(params, n=CLIENTS, max_tokens=64, ignore_eos=True)
        race(f"{CLIENTS} clients", llms, prompts[:1], batch)


if __name__ == "__main__":
    main()
