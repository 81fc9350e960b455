"""What the routes that pool share: some fields, and a reply that is never streamed."""

from collections.abc import Callable
from typing import Any, ClassVar, Literal

import numpy as np
from fastapi import Response
from pydantic import Field
from pydantic_core import to_json
from starlette.types import Receive, Scope, Send

from corelm.server.api.http.body_limits import MAX_VALUES
from corelm.server.api.http.json_response import json_response
from corelm.server.api.http.reply import Reply
from corelm.server.api.http.service import Service
from corelm.server.engine.choice import Job
from corelm.server.engine.group import Member
from corelm.server.engine.pooling.pooler import Pooler, Task
from corelm.server.engine.pooling.prompts import Truncation
from corelm.server.engine.pooling.sequence import Vector
from corelm.server.engine.request import Event
from corelm.server.schema import Json, Schema

VALUE_BYTES = 24  # of a pooled number, which is held in float64 and copied


class PoolingBody(Schema):
    not_implemented = {"priority": 0, "mm_processor_kwargs": None, "chat_template_kwargs": None}

    model: str | None = None
    request_id: str | None = None
    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["left", "right"] = "right"
    use_activation: bool | None = None
    cache_salt: str | None = Field(None, min_length=1, max_length=1024)

    job: ClassVar[Job]

    def engine(self, service: Service) -> Member:
        return service.check_model(self.model, self.job)

    def pooler(self, service: Service) -> Pooler:
        pooler = self.engine(service).pooler
        assert pooler
        return pooler

    def truncation(self) -> Truncation:
        return Truncation(self.truncate_prompt_tokens, self.truncation_side)

    def options(self) -> dict[str, Any]:
        """For Pooler's methods."""
        return {
            "truncation": self.truncation(),
            "cache_salt": self.cache_salt,
            "most_tokens": MAX_VALUES,
        }


class PoolingReply(Reply):
    """`fields` makes the route's own part of the body. It takes `value_bytes` for each number."""

    def __init__(
        self,
        service: Service,
        body: PoolingBody,
        task: Task,
        id_prefix: str,
        fields: Callable[[Vector], Json],
        value_bytes: int = 0,
    ) -> None:
        super().__init__(service, task.request, is_streamed=False)
        self.task, self.id_prefix, self.fields = task, id_prefix, fields
        self.request_id = body.request_id or ""
        self.model = body.model or body.engine(service).settings.model_names[0]
        values = task.request.choices * body.pooler(service).width
        self._bytes = values * (VALUE_BYTES + value_bytes)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["state"]["ticket"].charge(self._bytes)
        await super().__call__(scope, receive, send)

    def whole_response(self, events: list[Event]) -> Response:
        """Encodes one item at a time. All at once would hold the GIL, and so stop every chat."""
        self.first_event_time = self.last_event_time  # for the log: only now are all inputs read
        body = self.whole(events)
        if "data" not in body:
            return json_response(body)
        items = b",".join(to_json(item, fallback=np.ndarray.tolist) for item in body.pop("data"))
        text = b'{"data":[%b],%b' % (items, bytes(json_response(body).body)[1:])
        return Response(text, media_type="application/json")

    def whole(self, events: list[Event]) -> Json:
        tokens = self.prompt_tokens
        return {
            "id": f"{self.id_prefix}-{self.request_id}",
            "created": self.created,
            "model": self.model,
            **self.fields(self.task.result()),
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens, "completion_tokens": 0},
        }
