"""What every route needs: the engine, and the way from a body to its one request."""

import time
from dataclasses import fields
from typing import Annotated, Any

import fastapi

from corelm.configs.api import ApiConfig
from corelm.configs.errors import RequestError
from corelm.configs.sampling import SamplingParams
from corelm.server.api.http.queue_limits import QueueLimits
from corelm.server.api.openai.fields import GenerationBody
from corelm.server.chat.dialect import Dialect
from corelm.server.engine.request import EngineRequest
from corelm.server.engine.worker import EngineWorker
from corelm.server.text.grammar import Grammar

MAX_CHOICES = 2048  # prompts times n
SAMPLING_FIELDS = {field.name for field in fields(SamplingParams)} & {*GenerationBody.model_fields}


class Service:
    def __init__(self, worker: EngineWorker, settings: ApiConfig) -> None:
        self.worker = worker
        self.settings = settings
        self.queue_limits = QueueLimits(settings.max_num_queued_reqs, worker.engine.spare_bytes)
        self.validator = worker.engine.validator
        self.tokenizer = self.validator.tokenizer
        self.model_names = worker.settings.model_names
        self.dialect = Dialect.of(settings.chat_template or self.tokenizer.chat_template, settings)
        self.started = int(time.time())

    def check_model(self, name: str | None) -> None:
        if name and name not in self.model_names and not self.settings.skip_model_name_validation:
            raise RequestError(
                f"the model {name[:200]!r} is not served here: use {self.model_names[0]!r}",
                "model",
                status=404,
            )

    def encode(self, body: GenerationBody, text: str, add_special_tokens: bool) -> list[int]:
        limit = self.validator.max_len
        end = self.tokenizer.affordable_end(text, limit)
        if len(end) < len(text) and not body.truncate_prompt_tokens:
            raise RequestError(
                f"this model's maximum context length is {limit} tokens, and the prompt has "
                f"{len(text)} characters: shorten it or raise --max-model-len",
                "prompt",
            )
        return self.tokenizer.encode(end, add_special_tokens)

    def request(
        self, body: GenerationBody, prompts: list[list[int]], grammar: Grammar | None, **chosen: Any
    ) -> EngineRequest:
        """A value comes from the route (`chosen`), else the body, else the model's defaults."""
        given = {name: getattr(body, name) for name in SAMPLING_FIELDS} | chosen
        given["structured_outputs"] = None  # `grammar` holds it
        defaults: dict[str, Any] = {"max_tokens": None} | self.validator.sampling_defaults
        params = SamplingParams(**defaults | {k: v for k, v in given.items() if v is not None})
        if len(prompts) * params.n > MAX_CHOICES:
            raise RequestError(f"prompts times n is at most {MAX_CHOICES}: split the request", "n")
        return self.validator.request(prompts, params, grammar, body.cache_salt)


async def _service(http: fastapi.Request) -> Service:
    service: Service = http.app.state.service
    return service


ServiceArg = Annotated[Service, fastapi.Depends(_service)]
