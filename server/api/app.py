"""The FastAPI app."""

from importlib import import_module
from importlib.metadata import version

from fastapi import FastAPI

from corelm.server.api.http.auth import allow_origins
from corelm.server.api.http.errors import ERROR_HANDLERS
from corelm.server.api.http.middleware import RequestMiddleware
from corelm.server.api.http.service import Service

# Each of these modules has a `router`. To add an API, add its module.
ROUTE_MODULES = (
    "status",
    "page.routes",
    "openai.routes",
    "anthropic.routes",
    "pooling.routes",
    "tokenize",
)


def create_app(service: Service) -> FastAPI:
    app = FastAPI(
        title="corelm",
        version=version("corelm"),
        docs_url=None,  # FastAPI's documentation pages would load scripts from other hosts
        redoc_url=None,
        exception_handlers=ERROR_HANDLERS,
    )
    settings = service.settings
    app.state.service, app.root_path = service, settings.root_path.rstrip("/")
    for module in ROUTE_MODULES:
        app.include_router(import_module(f"corelm.server.api.{module}").router)
    app.add_middleware(RequestMiddleware, settings, service.queue_limits)
    allow_origins(app, settings)
    return app
