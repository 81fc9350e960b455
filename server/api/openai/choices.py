"""The reply format that completions and chat share: choices and usage."""

from collections.abc import Iterable, Iterator
from typing import ClassVar

from corelm.configs.errors import RequestError
from corelm.model.sampling.scores import Score
from corelm.server.api.http.errors import error_body
from corelm.server.api.openai.fields import GenerationBody, Json, StreamOptions
from corelm.server.api.reply import Reply
from corelm.server.api.service import Service
from corelm.server.engine.request import EngineRequest, Event, fold

LOGPROB_FLOOR = -9999.0


def logprob(score: Score) -> float:
    return max(score.logprob, LOGPROB_FLOOR)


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
        self.begun: set[int] = set()

    def whole_choice(self, total: Event) -> Json:
        raise NotImplementedError

    def chunk_choices(self, event: Event) -> Iterable[Json]:
        raise NotImplementedError

    def prompt_fields(self, first: Event) -> Json:
        """What was asked for about a choice's prompt."""
        fields: Json = {}
        if self.asked.return_token_ids:
            fields["prompt_token_ids"] = self.request.prompts[first.choice // self.request.params.n]
        if (wanted := self.asked.prompt_logprobs) is not None:
            rows = ([scores.chosen, *scores.top[:wanted]] for scores in first.prompt_scores)
            fields["prompt_logprobs"] = [
                None,
                *({s.token_id: self._ranked(s) for s in row} for row in rows),
            ]
        return fields

    def common_fields(self, event: Event) -> Json:
        return {
            "index": event.choice,
            "finish_reason": event.finish_reason,
            "stop_reason": event.stop_reason,
        } | ({"token_ids": event.token_ids} if self.asked.return_token_ids else {})

    def token_text(self, token_id: int) -> str:
        as_ids = self.asked.return_tokens_as_token_ids
        if self.service.settings.return_tokens_as_token_ids if as_ids is None else as_ids:
            return f"token_id:{token_id}"
        return self.service.tokenizer.token_text(token_id)

    def whole(self, events: list[Event]) -> Json:
        choices = [self.whole_choice(total) for total in fold(self.request, events)]
        return self._frame(self.whole_object, choices, with_usage=True)

    def frames(self, event: Event) -> Iterator[Json]:
        with_usage = self.options.include_usage and self.options.continuous_usage_stats
        for choice in self.chunk_choices(event):
            yield self._frame(self.chunk_object, [choice], with_usage)
        self.begun.add(event.choice)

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

    def _ranked(self, score: Score) -> Json:
        text = self.service.tokenizer.token_text(score.token_id)
        return {"logprob": logprob(score), "rank": score.rank, "decoded_token": text}
