#!/usr/bin/env python3
"""Greedy decode speed of servers on prose, code and chat, for races with speculative decoding.

Servers are given as to race.py, and take turns in the same way. It needs a trained chat model.
"""

import argparse
import json
import os
import signal
import statistics
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from race import call, running

QUESTIONS = {
    "prose": "Write an essay on how glaciers shape a landscape.",
    "code": "Write a Python class for a priority queue, without heapq.",
    "chat": "My sourdough never rises. What could I be doing wrong?",
}


def decode_speed(base: str, question: str, tokens: int) -> float:
    def complete(count: int) -> tuple[int, float]:
        body = {"messages": [{"role": "user", "content": question}], "max_tokens": count}
        start = time.perf_counter()
        reply = call(f"{base}/v1/chat/completions", body | {"temperature": 0})
        return reply["usage"]["completion_tokens"], time.perf_counter() - start

    complete(1)  # the prompt is cached from here on
    (count, whole), (_, first) = complete(tokens), complete(1)
    return (count - 1) / (whole - first)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("servers", nargs="+", metavar="NAME=COMMAND")
    parser.add_argument("--tokens", type=int, default=128)
    args = parser.parse_args()
    servers: dict[str, tuple[str, int]] = {}
    with tempfile.TemporaryDirectory() as logs, ExitStack() as stack:
        for name, command in (server.split("=", 1) for server in args.servers):
            servers[name] = stack.enter_context(running(command, Path(logs, name)))
            os.killpg(servers[name][1], signal.SIGSTOP)
        speeds: dict[str, dict[str, float]] = {name: {} for name in servers}
        for kind, question in QUESTIONS.items():
            for name, (base, group) in servers.items():
                os.killpg(group, signal.SIGCONT)
                speeds[name][kind] = round(decode_speed(base, question, args.tokens), 1)
                os.killpg(group, signal.SIGSTOP)
    for name, own in speeds.items():
        print(
            json.dumps(
                {"server": name, **own, "mean": round(statistics.geometric_mean(own.values()), 1)}
            )
        )


if __name__ == "__main__":
    main()
