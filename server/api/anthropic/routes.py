"""POST /v1/messages and /v1/messages/count_tokens."""

from fastapi import APIRouter, Response

from corelm.server.api.anthropic.body import CountBody, MessagesBody
from corelm.server.api.anthropic.reply import MessageReply, error_body
from corelm.server.api.http.counting import encode_any_length
from corelm.server.api.http.errors import ERROR_SHAPES, fields_renamed
from corelm.server.api.http.json_response import json_response
from corelm.server.api.http.service import ServiceArg
from corelm.server.chat.turn import plan_turn

router = APIRouter()
ERROR_SHAPES["/v1/messages"] = error_body
OWN_NAMES = {"prompt": "messages", "stop": "stop_sequences"}


@router.post("/v1/messages")
def create_message(body: MessagesBody, service: ServiceArg) -> Response:
    service.check_model(body.model)
    with fields_renamed(OWN_NAMES):
        asked = body.as_turn()
        turn = plan_turn(service.chat_template, asked, body.grammar())
        given = body.model_dump(include={"temperature", "top_p", "top_k", "seed", "max_tokens"})
        given["stop"] = () if asked.must_call else body.stop_sequences
        prompt = service.encode(turn.prompt, False, False)
        request = service.request([prompt], given, turn.grammar, body.cache_salt, turn.form)
    return MessageReply(service, request, turn.parser(), body.stream)


@router.post("/v1/messages/count_tokens")
def count_tokens(body: CountBody, service: ServiceArg) -> Response:
    service.check_model(body.model)
    with fields_renamed(OWN_NAMES):
        ids = encode_any_length(
            service.validator, service.chat_template.render(body.as_turn()), False
        )
    return json_response({"input_tokens": len(ids)})
