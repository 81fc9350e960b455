"""Every failure, in OpenAI's error shape."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from http import HTTPStatus
from typing import Any

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from corelm.configs.errors import PromptTooLongError, RequestError
from corelm.server.api.http.json_response import json_response

ERROR_TYPES = {400: "BadRequestError", 404: "NotFoundError", 500: "InternalServerError"}
OVERFLOW_CODE = "context_length_exceeded"
UNION_BRANCHES = ("str", "int", "NamedTool")  # pydantic puts these in the path of a field
ERROR_HEADERS = {
    401: {"www-authenticate": "Bearer"},
    429: {"retry-after": "1"},
    503: {"retry-after": "1"},
}


def error_body(error: RequestError) -> dict[str, Any]:
    kind = ERROR_TYPES.get(error.status) or HTTPStatus(error.status).phrase
    code = OVERFLOW_CODE if isinstance(error, PromptTooLongError) else error.status
    return {"error": {"message": str(error), "type": kind, "param": error.param, "code": code}}


# An API with another shape adds it here, under the start of its paths.
ERROR_SHAPES: dict[str, Callable[[RequestError], dict[str, Any]]] = {}


class ErrorResponse(Response):
    """In the shape of the API that the request was sent to."""

    def __init__(self, error: RequestError, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(status_code=error.status)
        self.error, self.own_headers = error, headers or ERROR_HEADERS.get(error.status, {})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope.setdefault("state", {})["error"] = self.error
        path = scope["path"].removeprefix(scope.get("root_path", ""))
        shapes = (shape for start, shape in ERROR_SHAPES.items() if path.startswith(start))
        response = json_response(next(shapes, error_body)(self.error), self.status_code)
        response.headers.update(self.own_headers)
        await response(scope, receive, send)


async def _refused(_: Request, error: RequestError) -> Response:
    return ErrorResponse(error)


async def _malformed(_: Request, error: RequestValidationError) -> Response:
    return ErrorResponse(_explain([{**p, "loc": p["loc"][1:]} for p in error.errors()]))


async def _unrouted(request: Request, error: HTTPException) -> Response:
    message = error.detail
    if error.status_code in (404, 405):
        asked = f"{request.method} {request.url.path[:200]}"
        message = f"there is no {asked}: GET /openapi.json lists the routes"
        if request.url.path.startswith(("/api/", "/completion", "/chat/", "/models")):
            message += ". Set the client to OpenAI's API, with a base URL that ends in /v1"
    return ErrorResponse(RequestError(message, status=error.status_code), error.headers)


ERROR_HANDLERS: dict[Any, Any] = {
    RequestError: _refused,
    RequestValidationError: _malformed,
    HTTPException: _unrouted,
}


@contextmanager
def fields_renamed(names: dict[str, str]) -> Iterator[None]:
    """Makes errors name the fields that the client sent. `names` maps our names to theirs."""
    try:
        yield
    except PromptTooLongError as overflow:
        overflow.param = names.get("prompt", "prompt")
        raise
    except (RequestError, ValidationError) as caught:
        error = caught if isinstance(caught, RequestError) else _explain(caught.errors())
        inner = error.param or ""
        outer = names.get(inner, inner)
        message = str(error) if inner == "prompt" else str(error).replace(inner, outer)
        raise RequestError(message, outer or None, error.status) from caught


def _explain(problems: Sequence[Any]) -> RequestError:
    # Each branch of a union reports an error. The deepest is the branch that the user meant.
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
    return RequestError("send a JSON object")
