"""One server for chat, embeddings and reranking: its memory, and how long requests wait.

    python -m benchmarks.retrieval CHAT EMBEDDER RERANKER

With sentence-transformers installed, it also times a query there, in this process.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import httpx

from benchmarks.race import call, memory_mib, running
from benchmarks.texts import mixed_texts

QUERY, PAUSE_SECONDS = "How does a for loop know when to stop?", 0.05


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("chat", "embedder", "reranker"):
        parser.add_argument(name)
    parser.add_argument("--serve", default=str(Path(sys.executable).with_name("serve")))
    args, log = parser.parse_args(), Path(tempfile.mkdtemp(), "log")
    alone = f"{args.serve} {args.chat} --enforce-eager --port {{port}}"
    alone += " --cache-dir none --no-enable-prefix-caching"
    with running(alone, log) as (base, group), httpx.Client(base_url=base) as client:
        _first_token(client)
        before = memory_mib(group)
    together = f"{alone} --pooling-model {args.embedder} {args.reranker}"
    with running(together, log) as (base, group), httpx.Client(base_url=base) as client:
        chat = partial(_first_token, client)
        chat()
        figures = {"added MiB": memory_mib(group) - before}
        query = _in_ms(lambda: client.post("/v1/embeddings", json={"input": QUERY}).json())
        figures["query ms"], texts = statistics.median(query), mixed_texts(2048)
        idle = [chat() for _ in range(30)]
        with ProcessPoolExecutor(1) as indexer:
            indexer.submit(_index, base, texts[:1]).result()  # starting a client takes a core
            index = indexer.submit(_index, base, texts)
            busy = [chat() for _ in iter(index.done, True)]
            index.result()
        call(
            f"{base}/rerank", {"query": QUERY, "documents": texts[:100], "max_tokens_per_doc": 512}
        )
        figures["added MiB after indexing"] = memory_mib(group) - before
    figures |= {"first token ms, idle": statistics.median(idle)}
    figures |= {"while indexing": statistics.median(busy), "at worst": max(busy)}
    if find_spec("sentence_transformers"):
        from sentence_transformers import SentenceTransformer

        encode = partial(SentenceTransformer(args.embedder).encode, QUERY)
        figures["query ms, sentence-transformers"] = statistics.median(_in_ms(encode))
    print(json.dumps({name: round(value, 1) for name, value in figures.items()}))


def _index(base: str, texts: list[str]) -> None:
    body = {"input": texts, "truncate_prompt_tokens": -1}
    httpx.post(f"{base}/v1/embeddings", json=body, timeout=600).raise_for_status()


def _first_token(client: httpx.Client) -> float:
    """In ms."""
    time.sleep(PAUSE_SECONDS)
    body = {"messages": [{"role": "user", "content": QUERY}], "max_tokens": 1}
    start = time.perf_counter()
    client.post("/v1/chat/completions", json=body).raise_for_status()
    return 1e3 * (time.perf_counter() - start)


def _in_ms(work: Callable[[], object]) -> list[float]:
    times = []
    for _ in range(200):
        start = time.perf_counter()
        work()
        times.append(1e3 * (time.perf_counter() - start))
    return times


if __name__ == "__main__":
    main()
