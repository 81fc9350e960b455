#!/usr/bin/env python3
"""Decode speed with and without prompt lookup, on a reply that copies and on free prose.

It needs a trained chat model. The two engines take turns, and must give the same tokens.
"""

import argparse
import statistics
import time
from dataclasses import replace

from transformers import AutoTokenizer

from corelm import LLM, SamplingParams
from corelm.server.cli.check import PROMPT

LOOKUP = {"method": "ngram", "num_speculative_tokens": 5}
TASKS = {
    "copy": [f"Repeat this text, word for word:\n\n{PROMPT}"],
    "prose": [f"Write a story about {subject}." for subject in ("a lighthouse", "two sisters")],
}


def decode(llm: LLM, prompt: list[int], params: SamplingParams) -> tuple[list[int], float]:
    """The reply, and its seconds after the first token."""
    llm.generate(prompt, replace(params, max_tokens=1))  # fills the prefix cache
    start = time.perf_counter()
    llm.generate(prompt, replace(params, max_tokens=1))
    first = time.perf_counter()
    [result] = llm.generate(prompt, params)
    return result.outputs[0].token_ids, time.perf_counter() - first - (first - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--quantization")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    settings = {"enforce_eager": True, "max_model_len": 1024, "quantization": args.quantization}
    plain, guessing = (LLM(args.model, speculative_config=c, **settings) for c in (None, LOOKUP))
    for name, texts in TASKS.items():
        ratios = []
        for seed in range(args.rounds):
            messages = [{"role": "user", "content": texts[seed % len(texts)]}]
            ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
            temperature = 0.7 if name == "prose" else 0
            params = SamplingParams(max_tokens=128, temperature=temperature, top_k=20, seed=seed)
            reply, slow = decode(plain, ids, params)
            same, fast = decode(guessing, ids, params)
            assert same == reply
            ratios.append(slow / fast)
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        print(f"{name}: {statistics.median(ratios):.2f}x ({spread}), {len(reply)} tokens")


if __name__ == "__main__":
    main()
