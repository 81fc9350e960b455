"""Embeddings beside sentence-transformers: texts a second over its best, and the least cosine.

Run it as `python -m benchmarks.embeddings MODEL`, with sentence-transformers installed. The texts
are paragraphs of Python's language reference, from a few words to a page.
"""

import argparse
import json
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from sentence_transformers import SentenceTransformer

from benchmarks.texts import mixed_texts
from corelm import LLM


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--texts", type=int, default=48)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[4, 32], help="the peer's")
    args = parser.parse_args()
    texts = mixed_texts(args.texts)
    exact, rounded = (
        SentenceTransformer(args.model, model_kwargs={"dtype": dtype})
        for dtype in (torch.float32, torch.bfloat16)
    )
    reference = exact.encode(texts, batch_size=4, normalize_embeddings=True)

    def embed(llm: LLM, texts: list[str]) -> Any:
        return np.array([result.outputs.embedding for result in llm.embed(texts, use_tqdm=False)])

    rivals: dict[str, Callable[[list[str]], Any]] = {}
    for bits in (None, "int8"):
        settings = {"quantization": bits, "enable_prefix_caching": False, "max_model_len": 2048}
        rivals[f"corelm {bits or ''}"] = partial(
            embed, LLM(args.model, enforce_eager=True, **settings)
        )
    peer = rounded if torch.cpu.get_capabilities().get("avx512_bf16") else exact
    for size in args.batch_sizes:
        rivals[f"sentence-transformers, batches of {size}"] = partial(peer.encode, batch_size=size)
    speeds: dict[str, list[float]] = {name: [] for name in rivals}
    cosines = {}
    for name, encode in [*rivals.items()] * args.rounds:
        start = time.perf_counter()
        vectors = encode(texts)
        speeds[name].append(len(texts) / (time.perf_counter() - start))
        cosines[name] = ((vectors * reference).sum(axis=1) / np.linalg.norm(vectors, axis=1)).min()
    for name, own in speeds.items():
        figures = {
            "texts/s": round(statistics.median(own), 2),
            "cosine": round(float(cosines[name]), 5),
        }
        print(json.dumps({"server": name.strip()} | figures))


if __name__ == "__main__":
    main()
