"""All of OpenAI's routes, and GET /v1/models."""

from fastapi import APIRouter, Response

from corelm.server.api.http.json_response import json_response
from corelm.server.api.http.service import Service, ServiceArg
from corelm.server.api.openai import chat, completions, responses
from corelm.server.engine.group import Member, members_of
from corelm.server.schema import Json

router = APIRouter()
router.include_router(completions.router)
router.include_router(chat.router)
router.include_router(responses.router)


@router.get("/v1/models")
async def list_models(service: ServiceArg) -> Response:
    cards = [
        _card(service, member, name)
        for member in members_of(service.worker.engine)
        for name in member.settings.model_names
    ]
    return json_response({"object": "list", "data": cards})


@router.get("/v1/models/{name:path}")
async def retrieve_model(name: str, service: ServiceArg) -> Response:
    member = service.check_model(name, "tokenize")
    return json_response(_card(service, member, name or service.model_names[0]))


def _card(service: Service, member: Member, name: str) -> Json:
    return {
        "id": name,
        "object": "model",
        "created": service.started,
        "owned_by": "corelm",
        "root": member.settings.model,
        "parent": None,
        "max_model_len": member.validator.max_len,
        "permission": [],
    }
