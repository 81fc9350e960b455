"""Restricts the next token, for requests with a grammar, banned tokens or a thinking budget."""

from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import numpy as np
from llguidance import LLMatcher

from corelm.configs.errors import RequestError
from corelm.configs.sampling import SamplingParams
from corelm.model.sampling.bitmask import Bitmask, all_but, bitmask
from corelm.server.engine.bounded_executor import BoundedExecutor
from corelm.server.engine.thought_limit import ThoughtCloser
from corelm.server.text.grammar import CompiledGrammar, Grammar, GrammarCompiler, next_mask
from corelm.server.text.reply_form import ReplyForm
from corelm.server.text.tokenizer import Tokenizer

GRAMMAR_TIMEOUT = 0.003  # seconds that a step waits for grammars before it goes on without them


@dataclass(frozen=True)
class TokenRules:
    """A request's restrictions, compiled once for all of its sequences."""

    vocab_size: int
    grammar: CompiledGrammar | None
    must_finish: bool  # stopping before the grammar's end gives the finish reason "length"
    allowed: Bitmask | None  # from allowed_token_ids
    bad_sequences: Sequence[Sequence[int]]
    min_tokens: int
    endings: Bitmask  # these are banned until there are min_tokens
    eos: Bitmask  # where a grammar allows one of these, it allows them all
    thought_closer: ThoughtCloser | None


def compile_rules(
    params: SamplingParams,
    grammar: Grammar | None,
    form: ReplyForm,
    tokenizer: Tokenizer,
    grammars: GrammarCompiler,
) -> TokenRules:
    """A `grammar` takes the place of the params' structured_outputs."""
    if params.structured_outputs and not grammar:
        grammar = Grammar.of(params.structured_outputs, "structured_outputs")
    spellings = {space + word.lstrip() for word in params.bad_words or () for space in ("", " ")}
    allowed, eos = params.allowed_token_ids, [*grammars.eos_token_ids, *form.end_token_ids]
    return TokenRules(
        grammars.vocab_size,
        grammars.compile(grammar) if grammar else None,
        bool(grammar and grammar.has_own_end),
        None if allowed is None else bitmask(allowed, grammars.vocab_size),
        [ids for text in spellings if (ids := tokenizer.encode(text, False))],
        params.min_tokens,
        bitmask([*eos, *(params.stop_token_ids or ())], grammars.vocab_size),
        bitmask(eos, grammars.vocab_size),
        ThoughtCloser(form.thought_limit, tokenizer) if form.thought_limit else None,
    )


class Constraints:
    """Follows one sequence through its request's rules, and combines them into one mask."""

    def __init__(self, rules: TokenRules, threads: BoundedExecutor) -> None:
        self._rules, self._threads = rules, threads
        self._output: list[int] = []
        self._matcher: LLMatcher | None = None
        self.pending: Future[list[Bitmask]] | None = None  # the grammar's next masks

    def accept(self, token_ids: list[int], draft: list[int]) -> None:
        self._output += token_ids
        if grammar := self._rules.grammar:
            self.pending = self._threads.submit(
                partial(self._advance, grammar.matcher, token_ids, draft)
            )

    def cancel(self) -> None:
        if self.pending:
            self.pending.cancel()

    def allowed(self, draft: list[int]) -> list[Bitmask | None]:
        """The next token's mask, then one after each draft token, until one would be empty.

        None allows every token. Raises RequestError if no token may come next.
        """
        grammar_masks: Sequence[Bitmask | None] = [None] * (1 + len(draft))
        if grammar := self._rules.grammar:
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
        rules = self._rules
        if rules.thought_closer and (token := rules.thought_closer.next_token(output)) is not None:
            return bitmask([token], rules.vocab_size)
        if grammar_mask is not None and (grammar_mask & rules.eos).any():
            grammar_mask = grammar_mask | rules.eos
        masks = [mask for mask in (rules.allowed, grammar_mask) if mask is not None]
        if banned := [
            last for *lead, last in rules.bad_sequences if not lead or output[-len(lead) :] == lead
        ]:
            masks.append(all_but(banned, rules.vocab_size))
        mask: Bitmask | None = np.bitwise_and.reduce(masks) if masks else None
        if len(output) < rules.min_tokens:
            non_ending = all_but([], rules.vocab_size) & ~rules.endings
            non_ending = non_ending if mask is None else non_ending & mask
            mask = (
                non_ending if non_ending.any() else mask
            )  # a finished grammar must be able to end
        return mask

    def _advance(self, start: LLMatcher, token_ids: list[int], draft: list[int]) -> list[Bitmask]:
        self._matcher = self._matcher or start.deep_copy()
        self._matcher.consume_tokens(token_ids)
        masks = [next_mask(self._matcher, self._rules.vocab_size)]
        if draft:
            trial = self._matcher.deep_copy()
            with suppress(RequestError):  # the draft ends where it breaks the grammar
                for token_id in draft:
                    trial.consume_token(token_id)
                    masks.append(next_mask(trial, self._rules.vocab_size))
        return masks


class Pausable(Protocol):
    constraints: Constraints | None
    is_paused: bool


def pause_for_grammars(running: Sequence[Pausable]) -> None:
    """Pauses each sequence whose next mask is late, so that a slow grammar stalls only its own."""
    masks = {s: mask for s in running if s.constraints and (mask := s.constraints.pending)}
    if not masks:
        return
    if len(masks) == len(running):
        wait(masks.values(), 10 * GRAMMAR_TIMEOUT, FIRST_COMPLETED)
    wait([mask for sequence, mask in masks.items() if not sequence.is_paused], GRAMMAR_TIMEOUT)
    for sequence, mask in masks.items():
        sequence.is_paused = not mask.done()
