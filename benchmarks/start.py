"""The time from `serve` to its first token, cold and warm, beside that of importing torch.

python -m benchmarks.start MODEL --enforce-eager -q int8
"""

import argparse
import json
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from functools import partial
from http.client import HTTPConnection
from pathlib import Path
from statistics import median

REQUESTS = {
    "/v1/completions": {"prompt": "Hello"},
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "Hello"}]},
}


def import_seconds() -> float:
    started = time.perf_counter()
    subprocess.run([sys.executable, "-c", "import torch"], check=True)
    return time.perf_counter() - started


def start_seconds(command: list[str], route: str) -> float:
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    body, started = json.dumps(REQUESTS[route] | {"max_tokens": 1}), time.perf_counter()
    with subprocess.Popen([*command, "--port", str(port)], stderr=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None:
                with suppress(ConnectionError):
                    connection = HTTPConnection("127.0.0.1", port)
                    connection.request("POST", route, body, {"Content-Type": "application/json"})
                    assert connection.getresponse().status == 200
                    return time.perf_counter() - started
                time.sleep(0.01)
            sys.exit(f"{' '.join(command)} has failed")
        finally:
            server.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--runs", type=int, default=5)
    about = "seconds before each run, in which a virtual machine's host may take free memory back"
    parser.add_argument("--pause", type=float, default=0, help=about)
    flags, serve_flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory(dir=Path.home()) as folder:
        serve = [str(Path(sys.executable).with_name("serve")), *serve_flags, "--cache-dir"]
        print(f"cold       {(cold := start_seconds([*serve, folder], '/v1/completions')):.2f} s")
        timers = [import_seconds, *(partial(start_seconds, [*serve, folder], r) for r in REQUESTS)]
        torch, *warm = (
            median(time.sleep(flags.pause) or timer() for _ in range(flags.runs))
            for timer in timers
        )
    print(f"import     {torch:.2f} s")
    for route, taken in zip(REQUESTS, warm, strict=True):
        ratios = f"{taken / torch:.2f} imports, {taken / cold:.2f} of cold"
        print(f"warm       {taken:.2f} s: {ratios}, {route}")


if __name__ == "__main__":
    main()
