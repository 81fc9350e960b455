"""The API key."""

import hmac
from collections.abc import Sequence

from starlette.requests import Request

from corelm.configs.errors import RequestError

OPEN_PATHS = ("/", "/health", "/metrics")  # all others need the key


def check_api_key(request: Request, keys: Sequence[str]) -> None:
    path = request.scope["path"].removeprefix(request.scope.get("root_path", "")) or "/"
    if path in OPEN_PATHS and request.method != "POST":
        return
    scheme, _, sent = request.headers.get("authorization", "").encode("latin-1").partition(b" ")
    own_header = request.headers.get("x-api-key", "").encode(
        "latin-1"
    )  # Anthropic's clients send it
    given = [sent if scheme.lower() == b"bearer" else b"", own_header]
    if not any(hmac.compare_digest(each, key.encode()) for each in given for key in keys):
        raise RequestError("send Authorization: Bearer YOUR_API_KEY, or x-api-key", status=401)
