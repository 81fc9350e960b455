"""Who may send requests: those with an API key, or without one, all but other sites' web pages."""

import hashlib
import hmac
import re
from collections.abc import Sequence

from starlette.applications import Starlette
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request

from corelm.configs.api import ApiConfig
from corelm.configs.errors import RequestError

OPEN_PATHS = ("/", "/health", "/metrics")  # all others need the key
# A site can point a public name at this server (DNS rebinding), but no address and no local name.
PUBLIC_ORIGIN = re.compile(r"null|https?://[^\[]*\.(?P<top_level>[a-z][^.:]*)\.?(:\d+)?")
LOCAL_DOMAINS = ("localhost", "local", "internal", "lan", "home", "arpa")


def tenant_of(request: Request, settings: ApiConfig) -> str:
    """Raises if its sender may not use the server. Without keys, all are one tenant."""
    if settings.api_key:
        return authenticate(request, settings.api_key)
    check_origin(request, settings.allowed_origins)
    return ""


def allow_origins(app: Starlette, settings: ApiConfig) -> None:
    if settings.allowed_origins:
        allowed = settings.allowed_origins, settings.allowed_methods, settings.allowed_headers
        app.add_middleware(CORSMiddleware, *allowed, settings.allow_credentials)


def authenticate(request: Request, keys: Sequence[str]) -> str:
    """A digest of the request's key, which names its tenant. Empty on a route that needs none."""
    path = request.scope["path"].removeprefix(request.scope.get("root_path", "")) or "/"
    if path in OPEN_PATHS and request.method != "POST":
        return ""
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    for sent in (token if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", "")):
        if any(hmac.compare_digest(sent.encode("latin-1"), key.encode()) for key in keys):
            return hashlib.sha256(sent.encode("latin-1")).hexdigest()
    raise RequestError("send Authorization: Bearer YOUR_API_KEY, or x-api-key", status=401)


def check_origin(request: Request, allowed: Sequence[str]) -> None:
    """A browser asks before it sends JSON to another origin, but not before it posts a form."""
    origin = request.headers.get("origin")
    if origin is None or origin in allowed or "*" in allowed:
        return
    named = PUBLIC_ORIGIN.fullmatch(origin.lower())
    is_json = request.headers.get("content-type", "").lower().startswith("application/json")
    if (named and named["top_level"] not in LOCAL_DOMAINS) or (
        request.method == "POST" and not is_json
    ):
        raise RequestError(
            f"pages from {origin[:200]} may not use this server: "
            "name that origin in --allowed-origins, or set --api-key",
            status=403,
        )
