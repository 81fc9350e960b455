"""The reply format that completions and chat share: choices and usage."""

from collections.abc import Iterable, Iterator
from typing import ClassVar

from corelm.configs.errors import RequestError
from corelm.server.api.http.errors import error_body
from corelm.server.api.http.reply import Reply
from corelm.server.api.http.service import Service
from corelm.server.api.openai.fields import GenerationBody, StreamOptions
from corelm.server.api.openai.logprobs import LogprobFormatter
from corelm.server.engine.request import EngineRequest, Event, fold
from corelm.server.schema import Json


class ChoicesReply(Reply):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, service: Service, body: GenerationBody, request: EngineRequest) -> None:
        super().__init__(service, request, body.stream)
        self.asked = body
        self.request_id = body.request_id or ""
        self.options = body.stream_options or StreamOptions()
        if service.settings.enable_force_include_usage:
            self.options = StreamOptions(include_usage=True, continuous_usage_stats=True)
        self.begun: set[int] = set()  # the choices whose first chunk has been sent
        as_ids = body.return_tokens_as_token_ids
        as_ids = service.settings.return_tokens_as_token_ids if as_ids is None else as_ids
        self.logprobs = LogprobFormatter(service.tokenizer, as_ids)

    def whole_choice(self, total: Event) -> Json:
        raise NotImplementedError

    def chunk_choices(self, event: Event) -> Iterable[Json]:
        raise NotImplementedError

    def prompt_fields(self, first: Event) -> Json:
        """The fields that describe a choice's prompt, if the request asks for them."""
        fields: Json = {}
        if self.asked.return_token_ids:
            fields["prompt_token_ids"] = self.request.prompts[first.choice // self.request.params.n]
        if (wanted := self.asked.prompt_logprobs) is not None:
            fields["prompt_logprobs"] = self.logprobs.for_prompt(first.prompt_scores, wanted)
        return fields

    def common_fields(self, event: Event) -> Json:
        return {
            "index": event.choice,
            "finish_reason": event.finish_reason,
            "stop_reason": event.stop_reason,
        } | ({"token_ids": event.token_ids} if self.asked.return_token_ids else {})

    def whole(self, events: list[Event]) -> Json:
        choices = [self.whole_choice(total) for total in fold(self.request, events)]
        return self._frame(self.whole_object, choices, with_usage=True)

    def frames(self, event: Event) -> Iterator[Json]:
        yield from map(self.chunk, self.chunk_choices(event))
        self.begun.add(event.choice)

    def chunk(self, choice: Json) -> Json:
        with_usage = self.options.include_usage and self.options.continuous_usage_stats
        return self._frame(self.chunk_object, [choice], with_usage)

    def closing(self, error: RequestError | None) -> Iterator[Json]:
        if error:
            yield error_body(error)
        elif self.options.include_usage:
            yield self._frame(self.chunk_object, [], with_usage=True)

    def _frame(self, kind: str, choices: list[Json], with_usage: bool) -> Json:
        frame: Json = {
            "id": f"{self.id_prefix}-{self.request_id}",
            "object": kind,
            "created": self.created,
            "model": self.service.model_names[0],
            "choices": choices,
        }
        if with_usage:
            frame["usage"] = {
                "prompt_tokens": self.prompt_tokens,
                "completion_tokens": self.completion_tokens,
                "total_tokens": self.prompt_tokens + self.completion_tokens,
                "prompt_tokens_details": {"cached_tokens": self.cached_tokens},
            }
        return frame
