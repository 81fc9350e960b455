"""Sends a batch's lines to the app, as many at a time as the engine can run."""

import asyncio
import json
from collections.abc import Iterator
from typing import Any

from starlette.types import ASGIApp, Message
from tqdm import tqdm

from corelm.configs.errors import StartError
from corelm.server.api.app import create_app
from corelm.server.api.batch.files import MOST_LINE_BYTES, Line, ResultFile
from corelm.server.api.http.service import Service
from corelm.server.schema import Json

RETRY_SECONDS = 0.2


async def run_batch(
    service: Service, lines: Iterator[Line], total: int, results: ResultFile
) -> int:
    """Returns how many results are errors."""
    app, failed = create_app(service), 0

    async def work() -> None:
        nonlocal failed
        for line in lines:
            result = await _answer(app, line)
            if service.worker.has_failed:
                raise StartError("the engine has failed: see the log, and run this again to go on")
            results.add(line, result)
            failed += result["error"] is not None
            progress.update()

    with tqdm(total=total, desc="Answering", unit=" requests", mininterval=2) as progress:
        await asyncio.gather(*(work() for _ in range(service.worker.settings.max_num_seqs)))
    return failed


async def _answer(app: ASGIApp, line: Line) -> Json:
    request: Json = {}
    try:
        request = _parse(line.text)
        path, body = _route(request), json.dumps(request["body"]).encode()
    except (ValueError, RecursionError) as problem:
        error = {"code": "invalid_request", "message": f"line {line.number}: {problem}"}
        return {"custom_id": request.get("custom_id"), "response": None, "error": error}
    status, reply = await _post(app, path, body)
    while status == 429:  # other lines hold the queue's memory
        await asyncio.sleep(RETRY_SECONDS)
        status, reply = await _post(app, path, body)
    response = {"status_code": status, "request_id": reply.get("id"), "body": reply}
    failure = None
    if status != 200:
        failure = {
            "code": str(status),
            "message": f"line {line.number}: {reply['error']['message']}",
        }
    return {"custom_id": request["custom_id"], "response": response, "error": failure}


def _parse(text: bytes) -> Json:
    if len(text) >= MOST_LINE_BYTES:
        raise ValueError(f"a line has under {MOST_LINE_BYTES} bytes: send less")
    request = json.loads(text, parse_constant=str)
    if not isinstance(request, dict):
        raise ValueError("each line is one JSON object")
    return {key.lower().replace("-", "_"): value for key, value in request.items()}


def _route(request: Json) -> str:
    for key, kind in (("custom_id", str | int), ("url", str), ("body", dict)):
        if not isinstance(request.get(key), kind):
            raise ValueError(f"{key} is missing, or has the wrong type")
    if str(request.get("method") or "POST").strip().upper() != "POST":
        raise ValueError("method must be POST")
    if request["body"].get("stream"):
        raise ValueError("a batch cannot stream: leave stream out")
    return "/" + str(request["url"]).strip(" /").lower()


async def _post(app: ASGIApp, path: str, body: bytes) -> tuple[int, Any]:
    incoming: asyncio.Queue[Message] = asyncio.Queue()
    incoming.put_nowait({"type": "http.request", "body": body})
    sent: list[Message] = []

    async def send(message: Message) -> None:
        sent.append(message)

    headers = [(b"content-type", b"application/json")]
    await app(
        {"type": "http", "method": "POST", "path": path, "headers": headers}, incoming.get, send
    )
    return sent[0]["status"], json.loads(b"".join(message["body"] for message in sent[1:]))
