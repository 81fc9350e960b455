"""An encoder beside sentence-transformers, ONNX Runtime and OpenVINO: texts or pairs a second.

Run it as `python -m benchmarks.encoders MODEL FOLDER`, with those three and nncf installed. The
peers' exports are kept in FOLDER. Each peer first tries every batch size, and then all take turns.
An embedder is judged by its least cosine to sentence-transformers in float32, and a reranker by
the cosine of all its logits.
"""

import argparse
import json
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer

from benchmarks.encoder_peers import export, in_batches, runtimes
from benchmarks.texts import mixed_texts
from corelm import LLM

Encode = Callable[[list[Any]], Any]
BATCH_SIZES = 1, 2, 4, 8, 32
QUERY = "How does a for loop know when to stop?"
REST_SECONDS = 0.3  # for the threads of the one before to stop spinning


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--reranks", action="store_true")
    parser.add_argument("--texts", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    texts = mixed_texts(args.texts + 32)
    every = [(QUERY, text) for text in texts] if args.reranks else texts
    inputs, calibration = every[: args.texts], every[args.texts :]
    kind = CrossEncoder if args.reranks else SentenceTransformer
    exact, rounded = (kind(args.model, model_kwargs={"dtype": d}) for d in ("float32", "bfloat16"))
    tokenizer, method = exact.tokenizer, "predict" if args.reranks else "encode"
    reference = getattr(exact, method)(inputs, batch_size=4)
    if not (args.folder / "int8.onnx").exists():
        args.folder.mkdir(parents=True, exist_ok=True)
        batches = [
            tokenizer(
                calibration[i : i + 2], padding=True, truncation=True, return_tensors="np"
            ).data
            for i in range(0, len(calibration), 2)
        ]
        export(args.model, args.reranks, batches, args.folder)

    rivals: dict[str, Encode] = {}
    peer = getattr(rounded if torch.cpu.get_capabilities().get("avx512_bf16") else exact, method)
    rivals |= _best("sentence-transformers", lambda n, own: peer(own, batch_size=n), inputs)
    for precision in ("plain", "int8"):
        for name, run in runtimes(args.folder, precision):
            rivals |= _best(f"{name}, {precision}", partial(in_batches, tokenizer, run), inputs)
    for name, settings in {"plain": {}, "int8": {"quantization": "int8"}}.items():
        rivals[f"corelm, {name}"] = partial(_ours, LLM(args.model, **settings), args.reranks)
    speeds: dict[str, list[float]] = {name: [] for name in rivals}
    for name, encode in [*rivals.items()] * args.rounds:
        speeds[name].append(_speed(encode, inputs))
    for name, encode in rivals.items():
        figures = round(statistics.median(speeds[name]), 1), _cosine(encode(inputs), reference)
        print(json.dumps(dict(zip(("peer", "speed", "cosine"), (name, *figures), strict=True))))


def _ours(llm: LLM, reranks: bool, inputs: list[Any]) -> Any:
    options: dict[str, Any] = {"truncate_prompt_tokens": -1, "use_tqdm": False}
    if reranks:
        return [result.outputs.score for result in llm.score(*zip(*inputs, strict=True), **options)]
    return [result.outputs.embedding for result in llm.embed(inputs, **options)]


def _best(
    name: str, encode: Callable[[int, list[Any]], Any], inputs: list[Any]
) -> dict[str, Encode]:
    sized = {size: partial(encode, size) for size in BATCH_SIZES}
    sized[4](inputs)
    size = max(sized, key=lambda size: _speed(sized[size], inputs))
    return {f"{name}, batches of {size}": sized[size]}


def _speed(encode: Encode, inputs: list[Any]) -> float:
    time.sleep(REST_SECONDS)
    start = time.perf_counter()
    encode(inputs)
    return len(inputs) / (time.perf_counter() - start)


def _cosine(results: Any, reference: Any) -> float:
    ours, theirs = (np.atleast_2d(np.array(x, np.float64)) for x in (results, reference))
    lengths = np.linalg.norm(ours, axis=1) * np.linalg.norm(theirs, axis=1)
    return round(float(((ours * theirs).sum(axis=1) / lengths).min()), 6)


if __name__ == "__main__":
    main()
