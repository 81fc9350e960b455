"""vLLM's routes that only use the tokenizer."""

from fastapi import APIRouter, Response
from pydantic import Field

from corelm.configs.errors import RequestError
from corelm.server.api.http.counting import encode_any_length
from corelm.server.api.http.json_response import json_response
from corelm.server.api.http.service import ServiceArg
from corelm.server.chat.conversation import Conversation
from corelm.server.chat.messages import MAX_MESSAGES, Message
from corelm.server.schema import Schema, TokenIds

router = APIRouter()


class TokenizeBody(Conversation):
    model: str | None = None
    prompt: str | None = None
    messages: list[Message] = Field(default_factory=list, max_length=MAX_MESSAGES, fail_fast=True)
    return_token_strs: bool = False


class DetokenizeBody(Schema):
    model: str | None = None
    tokens: TokenIds


@router.post("/tokenize")
def tokenize(body: TokenizeBody, service: ServiceArg) -> Response:
    validator = service.check_model(
        body.model, "generate" if body.messages else "tokenize"
    ).validator
    if (body.prompt is None) == (not body.messages):
        raise RequestError("send either prompt or messages", "prompt")
    text = service.chat_template.render(body) if body.prompt is None else body.prompt
    limit = validator.max_len
    is_given = "add_special_tokens" in body.model_fields_set
    ids = encode_any_length(
        validator, text, body.add_special_tokens if is_given else not body.messages
    )
    names = [*map(validator.tokenizer.backend.id_to_token, ids)] if body.return_token_strs else None
    return json_response(
        {"count": len(ids), "max_model_len": limit, "tokens": ids, "token_strs": names}
    )


@router.post("/detokenize")
def detokenize(body: DetokenizeBody, service: ServiceArg) -> Response:
    validator = service.check_model(body.model, "tokenize").validator
    validator.check_ids("tokens", body.tokens)
    return json_response({"prompt": validator.tokenizer.decode(body.tokens)})


@router.get("/tokenizer_info")
async def tokenizer_info(service: ServiceArg) -> Response:
    spec, names = service.tokenizer.spec, ("bos_token", "eos_token", "pad_token", "unk_token")
    info = {name: spec.named_tokens.get(name) for name in names}
    info["tokenizer_class"] = spec.class_name
    info["chat_template"] = service.chat_template.dialect.template or None
    return json_response(info)
