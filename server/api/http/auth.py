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
    is_known = any(hmac.compare_digest(sent, key.encode()) for key in keys)
    if scheme.lower() != b"bearer" or not is_known:
        raise RequestError("send Authorization: Bearer YOUR_API_KEY", status=401)
