"""The FastAPI app, and its routes that generate nothing."""

from importlib.metadata import version
from importlib.resources import files

from fastapi import APIRouter, FastAPI, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import HTMLResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from corelm.server.api.http.errors import handle_errors, json_response
from corelm.server.api.http.middleware import RequestMiddleware
from corelm.server.api.openai import chat, completions, responses, tokens
from corelm.server.api.service import Service, ServiceArg

router = APIRouter()

PAGE_POLICY = (
    "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; "
    "connect-src 'self'; img-src data:"
)


def create_app(service: Service) -> FastAPI:
    # FastAPI's documentation pages would load scripts from other hosts.
    app = FastAPI(title="corelm", version=version("corelm"), docs_url=None, redoc_url=None)
    settings = service.settings
    app.state.service, app.root_path = service, settings.root_path.rstrip("/")
    for routes in (router, completions.router, chat.router, responses.router, tokens.router):
        app.include_router(routes)
    handle_errors(app)
    app.add_middleware(RequestMiddleware, settings, service.queue_limits)
    if settings.allowed_origins:
        app.add_middleware(
            CORSMiddleware,
            settings.allowed_origins,
            settings.allowed_methods,
            settings.allowed_headers,
            settings.allow_credentials,
        )
    return app


@router.get("/", include_in_schema=False)
async def page() -> Response:
    text = files("corelm.server.api").joinpath("index.html").read_bytes()
    return HTMLResponse(text, headers={"content-security-policy": PAGE_POLICY})


@router.get("/version")
async def get_version() -> Response:
    return json_response({"version": version("corelm")})


@router.get("/metrics")
async def metrics(service: ServiceArg) -> Response:
    registry = service.worker.engine.metrics.registry
    return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)


@router.head("/health", include_in_schema=False)
@router.get("/health")
async def health(service: ServiceArg) -> Response:
    is_down = service.worker.has_failed or service.queue_limits.closed_because
    return Response(status_code=503 if is_down else 200)


@router.get("/v1/models")
async def list_models(service: ServiceArg) -> Response:
    card = {
        "object": "model",
        "created": service.started,
        "owned_by": "corelm",
        "root": service.worker.settings.model,
        "parent": None,
        "max_model_len": service.validator.max_len,
        "permission": [],
    }
    cards = [{"id": name} | card for name in service.model_names]
    return json_response({"object": "list", "data": cards})
