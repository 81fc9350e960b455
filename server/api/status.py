"""The routes that report on the server: its version, metrics and health."""

from importlib.metadata import version

from fastapi import APIRouter, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from corelm.server.api.http.json_response import json_response
from corelm.server.api.http.service import ServiceArg

router = APIRouter()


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
