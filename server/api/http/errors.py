"""Every failure, in OpenAI's error shape."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import ValidationError
from starlette.exceptions import HTTPException

from corelm.configs.errors import RequestError

ERROR_TYPES = {400: "BadRequestError", 404: "NotFoundError", 500: "InternalServerError"}
UNION_BRANCHES = ("str", "int", "NamedTool")  # pydantic puts these in the path of a field
ERROR_HEADERS = {
    401: {"www-authenticate": "Bearer"},
    429: {"retry-after": "1"},
    503: {"retry-after": "1"},
}


def error_body(error: RequestError) -> dict[str, Any]:
    kind = ERROR_TYPES.get(error.status) or HTTPStatus(error.status).phrase
    return {
        "error": {"message": str(error), "type": kind, "param": error.param, "code": error.status}
    }


def json_response(body: Any, status: int = 200) -> Response:
    """In ASCII, so that no text, however broken, can fail to encode."""
    return Response(json.dumps(body, separators=(",", ":")), status, media_type="application/json")


def error_response(error: RequestError) -> Response:
    response = json_response(error_body(error), error.status)
    response.headers.update(ERROR_HEADERS.get(error.status, {}))
    return response


def handle_errors(app: FastAPI) -> None:
    @app.exception_handler(RequestError)
    async def refused(_: Request, error: RequestError) -> Response:
        return error_response(error)

    @app.exception_handler(RequestValidationError)
    async def malformed(_: Request, error: RequestValidationError) -> Response:
        return error_response(_explain([{**p, "loc": p["loc"][1:]} for p in error.errors()]))

    @app.exception_handler(HTTPException)
    async def unrouted(_: Request, error: HTTPException) -> Response:
        response = error_response(RequestError(error.detail, status=error.status_code))
        response.headers.update(error.headers or {})
        return response


@contextmanager
def fields_renamed(names: dict[str, str]) -> Iterator[None]:
    """For a route whose fields have other names further in: errors use those that were sent."""
    try:
        yield
    except (RequestError, ValidationError) as caught:
        error = caught if isinstance(caught, RequestError) else _explain(caught.errors())
        inner = error.param or ""
        outer = names.get(inner, inner)
        message = str(error) if inner == "prompt" else str(error).replace(inner, outer)
        raise RequestError(message, outer or None, error.status) from caught


def _explain(problems: Sequence[Any]) -> RequestError:
    # Each branch of a union complains; the one that got deepest is the one that the user meant.
    problem = max(problems, key=lambda problem: len(problem["loc"]))
    if problem["type"] == "json_invalid":
        return RequestError(f"the body is not valid JSON: {problem['ctx']['error']}")
    path = [str(part) for part in problem["loc"] if "[" not in str(part)]
    path = [part for part in path if part not in UNION_BRANCHES]
    message = problem["msg"].removeprefix("Value error, ")
    if path:
        return RequestError(f"{'.'.join(path)}: {message}", path[0])
    if problem["type"] == "value_error":
        return RequestError(message, message.split()[0])
    return RequestError("send a JSON object, with Content-Type: application/json")
