"""Estimates the memory of a reply, and takes it from the queue's."""

from dataclasses import replace

from corelm.server.api.http.queue_limits import Ticket
from corelm.server.engine.request import EngineRequest, Event
from corelm.server.engine.worker import MOST_UNREAD

# A score's bytes include its JSON.
CHOICE_BYTES, TOKEN_BYTES, EVENT_BYTES, SCORE_BYTES, BIAS_BYTES = 8192, 48, 512, 512, 128
UNREAD_BYTES = MOST_UNREAD * EVENT_BYTES  # of a stream that waits for its reader
# Room for the scores of so many tokens is set aside before a choice starts. Otherwise all replies
# would fill the memory together, and then have to end one by one.
FIRST_TOKENS = 1024


def waiting_bytes(request: EngineRequest) -> int:
    params = request.params
    per_token = TOKEN_BYTES + _scores_bytes(params.prompt_logprobs)
    choices = params.n * sum(CHOICE_BYTES + per_token * len(ids) for ids in request.prompts)
    return choices + BIAS_BYTES * len(params.logit_bias or ())


class WholeReplyMemory:
    """For a reply that is kept until it ends. Only log-probabilities make one large."""

    def __init__(self, ticket: Ticket, request: EngineRequest, max_len: int) -> None:
        """Refuses a request whose reply could outgrow the memory. If it sets no max_tokens, its
        reply ends where the memory does, and `self.request` says so."""
        self._ticket, self._used = ticket, 0
        self._token_bytes = _scores_bytes(request.params.logprobs)
        step_bytes, growth = self._token_bytes * request.choices, ticket.queue_limits.most_growth
        tokens = max_len - min(map(len, request.prompts))
        if request.params.max_tokens is not None:
            tokens = min(tokens, request.params.max_tokens)
        elif tokens * step_bytes > growth:
            tokens = min(tokens, max(1, request.params.min_tokens, growth // step_bytes))
            request = replace(request, params=replace(request.params, max_tokens=tokens))
        self.request = request
        self._charged = max(0, tokens * step_bytes - growth)
        self._first_bytes = min(tokens, FIRST_TOKENS) * step_bytes
        ticket.charge(self._charged)

    async def start(self) -> None:
        await self._ticket.grow_to(self._first_bytes - self._charged)

    async def add(self, event: Event) -> None:
        self._ticket.count(EVENT_BYTES)
        self._used += self._token_bytes * len(event.scores)
        await self._ticket.grow_to(self._used - self._charged)


def _scores_bytes(alternatives: int | None) -> int:
    return 0 if alternatives is None else SCORE_BYTES * (1 + alternatives)
