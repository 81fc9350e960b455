"""Which tokens may come next: grammar, allowed ids, bad words and a least length, as one mask."""

from collections.abc import Collection, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

import numpy as np
from llguidance import LLMatcher

from corelm.configs.errors import RequestError
from corelm.model.sampling.bitmask import Bitmask, all_but
from corelm.server.engine.request import EngineRequest
from corelm.server.text.grammar import next_mask

# Threads start only as they are needed, and llguidance lets go of the GIL.
GRAMMAR_THREADS = ThreadPoolExecutor(128, "grammar")


class Constraints:
    def __init__(
        self, request: EngineRequest, vocab_size: int, eos_token_ids: Collection[int]
    ) -> None:
        self._request = request
        self._vocab_size = vocab_size
        self._eos_token_ids = eos_token_ids
        self._output: list[int] = []
        self._matcher: LLMatcher | None = None
        self.pending: Future[list[Bitmask]] | None = None  # the grammar's next masks

    def accept(self, token_ids: list[int], draft: list[int]) -> None:
        self._output += token_ids
        if grammar := self._request.grammar:
            self.pending = GRAMMAR_THREADS.submit(self._advance, grammar.matcher, token_ids, draft)

    def allowed(self, draft: list[int]) -> list[Bitmask | None]:
        """The next token's mask, then one more for each guess, as far as there can be one.

        None lets anything come. Raises RequestError if nothing may come next.
        """
        grammar_masks: Sequence[Bitmask | None] = [None] * (1 + len(draft))
        if grammar := self._request.grammar:
            grammar_masks = self.pending.result() if self.pending else [grammar.first_mask]
        masks: list[Bitmask | None] = []
        for place, grammar_mask in enumerate(grammar_masks[: 1 + len(draft)]):
            mask = self._mask(self._output + draft[:place] if place else self._output, grammar_mask)
            if mask is not None and not mask.any():
                break
            masks.append(mask)
        if not masks:
            raise RequestError(
                "no token is allowed: loosen the grammar, bad_words or allowed_token_ids"
            )
        return masks

    def _mask(self, output: list[int], grammar_mask: Bitmask | None) -> Bitmask | None:
        request = self._request
        masks = [mask for mask in (request.allowed, grammar_mask) if mask is not None]
        if banned := [
            last
            for *lead, last in request.bad_sequences
            if not lead or output[-len(lead) :] == lead
        ]:
            masks.append(all_but(banned, self._vocab_size))
        mask: Bitmask | None = np.bitwise_and.reduce(masks) if masks else None
        if len(output) < request.params.min_tokens:
            going_on = all_but({*self._eos_token_ids, *request.stop_token_ids}, self._vocab_size)
            going_on = going_on if mask is None else going_on & mask
            mask = going_on if going_on.any() else mask  # a grammar may have nothing more to say
        return mask

    def _advance(self, start: LLMatcher, token_ids: list[int], draft: list[int]) -> list[Bitmask]:
        self._matcher = self._matcher or start.deep_copy()
        self._matcher.consume_tokens(token_ids)
        masks = [next_mask(self._matcher, self._vocab_size)]
        if draft:
            trial = self._matcher.deep_copy()
            with suppress(RequestError):  # a guess that breaks the grammar ends the draft
                for token_id in draft:
                    trial.consume_token(token_id)
                    masks.append(next_mask(trial, self._vocab_size))
        return masks
