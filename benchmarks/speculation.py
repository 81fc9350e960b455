#!/usr/bin/env python3
"""Decode speed with speculation over speed without it, on prose, code and chat.

speculation.py MODEL '{"model": "DRAFT", "quantization": "int8"}' '{"quantization": "int4"}'

It needs a trained chat model. The engines take turns, and must give the same tokens.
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


def decode(llm: LLM, prompt: list[int], params: SamplingParams) -> tuple[list[list[int]], float]:
    """Each choice's tokens, and the seconds after the first of them."""
    engine, first = llm._engine, 0.0
    replies: list[list[int]] = [[] for _ in range(params.n)]
    engine.add(engine.validator.request([prompt], params))
    while not engine.is_idle:
        for event in engine.step():
            replies[event.choice] += event.token_ids
            first = first or time.perf_counter()
    return replies, time.perf_counter() - first


def print_rows(llm: LLM) -> None:
    """What checking a draft costs."""
    times: dict[int, list[float]] = {rows: [] for rows in (1, 2, 4, 6, 8)}
    sampler = Sampler(SamplingParams(temperature=0), [], 0, 0)
    for rows, samples in [*times.items()] * 9:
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
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--batch", action="store_true", help=f"also with {CLIENTS} clients")
    args = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    settings = {"quantization": args.quantization, "isa": args.isa, "max_model_len": 1024}
    plain, *others = (
        LLM(args.model, enforce_eager=True, speculative_config=config, **settings)
        for config in (None, *args.configs)
    )
    print_rows(plain)
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS.values()]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    greedy = SamplingParams(max_tokens=args.tokens, temperature=0, seed=0)
    sampled = replace(greedy, temperature=0.7)
    tasks = {
        f"{name}, temperature {params.temperature}": (prompt, params)
        for params in (greedy, sampled)
        for name, prompt in zip(QUESTIONS, prompts, strict=True)
    }
    if args.batch:
        tasks[f"{CLIENTS} clients"] = prompts[0], replace(sampled, n=CLIENTS, max_tokens=48)
    for name, task in tasks.items() if others else ():
        reply, slow = decode(plain, *task)
        results = [decode(llm, *task) for llm in others]
        assert all(tokens == reply for tokens, _ in results)
        ratios = (f"{slow / fast:.2f}x" for _, fast in results)
        print(f"{name}: {sum(map(len, reply)) / slow:.1f} tokens/s without;", *ratios, flush=True)


if __name__ == "__main__":
    main()
