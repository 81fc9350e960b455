#!/usr/bin/env python3
"""How long a short chat waits for its first token, alone and beside each kind of large request.

fairness.py 'serve MODEL --enforce-eager --kv-cache-memory-bytes 2G --port {port}'

The last kind needs a KV cache that cannot hold two of the long prompts at once.
"""

import argparse
import json
import socket
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import mean
from typing import Any

from race import client, prompt, running

CHAT_TOKENS, TRIES, STEPS = 30, 5, 10


def start_request(base: str, body: dict[str, Any]) -> socket.socket:
    """It runs until the socket is closed."""
    data, (host, port) = json.dumps(body | {"ignore_eos": True}), base[7:].split(":")
    peer = socket.create_connection((host, int(port)))
    head = "POST /v1/completions HTTP/1.1\r\nhost: x\r\ncontent-type: application/json\r\n"
    peer.sendall(f"{head}content-length: {len(data)}\r\n\r\n{data}".encode())
    return peer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command")
    parser.add_argument("--long", type=int, default=16000, help="tokens in a long prompt")
    args = parser.parse_args()
    loads = {
        "an idle server": [],
        "n: 128": [{"prompt": prompt(8), "n": 128, "max_tokens": 200}],
        "a long prompt": [{"prompt": prompt(args.long)}],
        "a prompt that does not fit yet": [{"prompt": prompt(args.long)} for _ in range(2)],
    }
    with tempfile.NamedTemporaryFile() as log, running(args.command, Path(log.name)) as (base, _):
        complete = client(base)
        for name, bodies in loads.items():
            with ExitStack() as stack:
                for body in bodies:
                    stack.enter_context(start_request(base, body))
                time.sleep(3)
                waits = []
                for attempt in range(TRIES):
                    time.sleep(0.1 * attempt)  # so that it arrives at any point of a step
                    waits.append(complete(prompt(CHAT_TOKENS), 1))
                # Each token of a reply takes a step.
                step = (complete(prompt(CHAT_TOKENS), 1 + STEPS) - mean(waits)) / STEPS
            span = f"{min(waits):.2f} to {max(waits):.2f} s"
            print(f"Beside {name}: the first token takes {span}, and a step {step:.2f} s")


if __name__ == "__main__":
    main()
