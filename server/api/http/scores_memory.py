"""The memory of a whole reply with log-probabilities, which grows until the reply ends."""

from dataclasses import replace

from corelm.server.api.http.queue_limits import ARRIVALS_SHARE, Ticket
from corelm.server.api.http.reply_memory import scores_bytes
from corelm.server.engine.request import EngineRequest, Event

# Replies wait beyond this share of the queue's memory, except the oldest growing one. The memory
# beyond ARRIVALS_SHARE is kept for that one, so that a reply can always end.
GROWTH_SHARE = 0.5
# Room for the scores of so many tokens is set aside before a choice starts. Otherwise all replies
# would fill the memory together, and then have to end one by one.
FIRST_TOKENS = 1024


class ScoresMemory:
    def __init__(self, ticket: Ticket, request: EngineRequest, max_len: int) -> None:
        """Refuses a request whose reply could outgrow the memory. If it sets no max_tokens, its
        reply ends where the memory does, and `self.request` says so."""
        self._ticket, self._used, self._grown = ticket, 0, 0
        self._token_bytes = scores_bytes(request.params.logprobs)
        step_bytes = self._token_bytes * request.choices
        growth = int(ticket.queue_limits.most_bytes * (1 - ARRIVALS_SHARE))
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
        await self._grow_to(self._first_bytes - self._charged)

    async def add(self, event: Event) -> None:
        self._used += self._token_bytes * len(event.scores)
        await self._grow_to(self._used - self._charged)

    async def _grow_to(self, size: int) -> None:
        """Waits until the reply may hold so much beyond what it was charged."""
        ticket, limits, more = self._ticket, self._ticket.queue_limits, size - self._grown
        if more <= 0:
            return
        limits.growing[ticket] = None
        room = limits.most_bytes * GROWTH_SHARE
        while limits.bytes + more > room and next(iter(limits.growing)) is not ticket:
            await limits.has_freed.wait()
        self._grown = size
        ticket.count(more)
