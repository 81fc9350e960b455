"""Sends a batch's lines to the app, as many at a time as the engine can run."""

import asyncio
import json
from collections.abc import Iterator
from urllib.parse import quote

import httpx
from tqdm import tqdm

from corelm.configs.errors import StartError
from corelm.server.api.app import create_app
from corelm.server.api.batch.requests import Line
from corelm.server.api.batch.results import ResultFile
from corelm.server.api.http.service import Service
from corelm.server.schema import Json

RETRY_SECONDS = 0.2


async def run_batch(
    service: Service, lines: Iterator[Line], total: int, results: ResultFile
) -> tuple[int, str]:
    """Returns how many results are errors, and the first one's message."""
    transport = httpx.ASGITransport(create_app(service))
    client = httpx.AsyncClient(transport=transport, base_url="http://batch")
    failed, first_error = 0, ""

    async def work() -> None:
        nonlocal failed, first_error
        for line in lines:
            result = await _answer(client, line)
            if service.worker.has_failed:
                raise StartError("the engine has failed: see the log, and run this again to go on")
            results.add(line, result)
            if error := result["error"]:
                failed, first_error = failed + 1, first_error or error["message"]
            progress.update()

    with tqdm(total=total, desc="Answering", unit=" requests", mininterval=2) as progress:
        await asyncio.gather(*(work() for _ in range(service.worker.settings.max_num_seqs)))
    return failed, first_error


async def _answer(client: httpx.AsyncClient, line: Line) -> Json:
    request: Json = {}
    try:
        request = line.parse()
        path, body = _route(request), json.dumps(request["body"])
    except (ValueError, RecursionError) as problem:
        error = {"code": "invalid_request", "message": f"line {line.number}: {problem}"}
        return {"custom_id": request.get("custom_id"), "response": None, "error": error}
    while (answer := await client.post(path, content=body)).status_code == 429:
        await asyncio.sleep(RETRY_SECONDS)  # other lines hold the queue's memory
    status, reply = answer.status_code, answer.json()
    response = {"status_code": status, "request_id": reply.get("id"), "body": reply}
    failure = None
    if status != 200:
        failure = {
            "code": str(status),
            "message": f"line {line.number}: {reply['error']['message']}",
        }
    return {"custom_id": request["custom_id"], "response": response, "error": failure}


def _route(request: Json) -> str:
    for key, kind in (("custom_id", str | int), ("url", str), ("body", dict)):
        if not isinstance(request.get(key), kind):
            raise ValueError(f"{key} is missing, or has the wrong type")
    if str(request.get("method") or "POST").strip().upper() != "POST":
        raise ValueError("method must be POST")
    if request["body"].get("stream"):
        raise ValueError("a batch cannot stream: leave stream out")
    return "/" + quote(request["url"].strip(" /").lower()[:200])
