"""All of OpenAI's routes, and GET /v1/models."""

from fastapi import APIRouter, Response

from corelm.server.api.http.json_response import json_response
from corelm.server.api.http.service import ServiceArg
from corelm.server.api.openai import chat, completions, responses

router = APIRouter()
router.include_router(completions.router)
router.include_router(chat.router)
router.include_router(responses.router)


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
