"""What every route needs: the engine, the settings, and a way to make an engine request."""

import time
from functools import cached_property
from typing import Annotated, Any

import fastapi

from corelm.configs.api import ApiConfig
from corelm.configs.errors import PromptTooLongError, RequestError
from corelm.configs.sampling import SamplingParams
from corelm.server.api.http.queue_limits import QueueLimits
from corelm.server.chat.template import ChatTemplate
from corelm.server.engine.choice import Job, choose_model
from corelm.server.engine.group import Member
from corelm.server.engine.request import EngineRequest
from corelm.server.engine.worker import EngineWorker
from corelm.server.schema import Json
from corelm.server.text.grammar import Grammar
from corelm.server.text.long_texts import affordable_end
from corelm.server.text.reply_form import PLAIN_TEXT, ReplyForm

MAX_CHOICES = 2048  # prompts times n


class Service:
    def __init__(self, worker: EngineWorker, settings: ApiConfig) -> None:
        self.worker = worker
        self.settings = settings
        self.queue_limits = QueueLimits(settings.max_num_queued_reqs, worker.engine.spare_bytes)
        self.validator = worker.engine.validator
        self.tokenizer = self.validator.tokenizer
        self.model_names = worker.settings.model_names
        self.started = int(time.time())

    @cached_property
    def chat_template(self) -> ChatTemplate:
        return ChatTemplate(self.tokenizer, self.settings.chat)

    def check_model(self, name: str | None, job: Job = "generate") -> Member:
        return choose_model(self.worker.engine, name, job, self.settings.skip_model_name_validation)

    def encode(self, text: str, add_special_tokens: bool, may_truncate: bool) -> list[int]:
        limit = self.validator.max_len
        end = affordable_end(self.tokenizer, text, limit)
        ids = self.tokenizer.encode(end, add_special_tokens)
        if len(end) < len(text) and not may_truncate:
            raise PromptTooLongError(max(limit, len(ids)) * len(text) // len(end), limit, True)
        return ids

    def request(
        self,
        prompts: list[list[int]],
        given: Json,
        grammar: Grammar | None,
        cache_salt: str | None,
        form: ReplyForm = PLAIN_TEXT,
    ) -> EngineRequest:
        """`given` holds fields of SamplingParams. For a None, the model's default applies."""
        defaults: dict[str, Any] = {"max_tokens": None} | self.validator.sampling_defaults
        params = SamplingParams(**defaults | {k: v for k, v in given.items() if v is not None})
        if len(prompts) * params.n > MAX_CHOICES:
            raise RequestError(f"prompts times n is at most {MAX_CHOICES}: split the request", "n")
        return self.validator.request(prompts, params, grammar, cache_salt, form)


async def _service(http: fastapi.Request) -> Service:
    service: Service = http.app.state.service
    return service


ServiceArg = Annotated[Service, fastapi.Depends(_service)]
