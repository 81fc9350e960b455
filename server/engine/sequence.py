"""One choice of a request: its tokens, its stop rules, and the events that it gives."""

from corelm.configs.errors import RequestError
from corelm.model.run.batch import Chunk
from corelm.model.run.runner import Job
from corelm.model.sampling.bitmask import Bitmask
from corelm.model.sampling.sampler import Sampler
from corelm.server.engine.bounded_executor import BoundedExecutor
from corelm.server.engine.constraints import Constraints
from corelm.server.engine.metrics import Timeline
from corelm.server.engine.request import EngineRequest, Event
from corelm.server.engine.schedule.scheduler import Schedulable
from corelm.server.engine.validation import RequestValidator
from corelm.server.text.detokenizer import Detokenizer

NOT_FINITE = "the model's logits are not finite: its weights may be damaged"


class SequenceState(Schedulable):
    def __init__(
        self,
        request: EngineRequest,
        choice: int,
        seed: int,
        validator: RequestValidator,
        grammar_threads: BoundedExecutor,
    ) -> None:
        params, max_len, eos_token_ids = request.params, validator.max_len, request.eos_token_ids
        prompt = request.prompts[choice // params.n]
        super().__init__(list(prompt), request, cache_salt=request.cache_salt)
        self.request = request
        self.choice = choice
        self.prompt_length = len(prompt)
        new_tokens = max_len if params.max_tokens is None else params.max_tokens
        self.final_length = min(max_len, len(prompt) + new_tokens)
        # A finished grammar allows nothing else, so it ends the sequence even under ignore_eos.
        has_grammar = request.rules and request.rules.grammar
        self.eos_token_ids = () if params.ignore_eos and not has_grammar else eos_token_ids
        self.sampler = Sampler(params, prompt, seed, choice % params.n, request.biases)
        self.constraints = Constraints(request.rules, grammar_threads) if request.rules else None
        end_text = "" if params.ignore_eos else request.end_text
        backend = validator.tokenizer.backend
        self.detokenizer = Detokenizer(backend, prompt, params, request.marks, end_text)
        self.unplanned: list[int] = []  # new tokens, until `plan` is called
        self.timeline = Timeline(request.arrival)
        self.error: RequestError | None = None
        self.short_length = validator.short_length
        self.is_long = len(prompt) > self.short_length

    @property
    def output_length(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def must_restart(self) -> bool:
        """Once a text outgrows LongRoPE's short frequencies, all of it is computed again."""
        return not self.is_long and len(self.tokens) > self.short_length

    def job(self, positions: range) -> Job:
        """The work of computing these positions. Those past the known tokens are the draft's."""
        if self.unplanned:  # it was not running when drafts were made
            self.plan([])
        draft = self.draft[: max(0, positions.stop - len(self.tokens))]
        allowed = self._allowed(draft) if positions.stop >= len(self.tokens) else []
        draft = draft[: max(0, len(allowed) - 1)]
        tokens = self.tokens[positions.start : positions.stop] + draft
        chunk = Chunk(tokens, positions[0], self.blocks, len(allowed), self.slots, len(self.tokens))
        return Job(chunk, self.sampler, draft, allowed)

    def _allowed(self, draft: list[int]) -> list[Bitmask | None]:
        """A mask for each token that this step may sample. None allows every token."""
        try:
            return (
                self.constraints.allowed(draft) if self.constraints else [None] * (1 + len(draft))
            )
        except RequestError as error:
            self.error = error
            return []

    def advance(self, job: Job) -> Event | None:
        """Takes in the results of `job`. There is no event until the prefill is complete."""
        event = Event(self.request, self.choice, cached_tokens=self.cached_tokens or 0)
        # Logits that fail after an accepted draft token fail again in the next step, if any.
        if self.error or (job.failed and not job.token_ids):
            event.finish_reason = "error"
            event.error = self.error or RequestError(NOT_FINITE, status=500)
            return event
        if self.computed < len(self.tokens):
            return None
        for token_id in job.token_ids[: self.final_length - len(self.tokens)]:
            if not event.finish_reason:
                self._append(token_id, event)
        event.scores = job.scores[: len(event.token_ids)]
        if event.finish_reason is None and len(self.tokens) == self.final_length:
            event.finish_reason = "length"
        if event.finish_reason:
            event.text += self.detokenizer.flush()
            return event
        self.unplanned += event.token_ids
        self.draft = []
        return event

    def plan(self, draft: list[int]) -> None:
        """Call after new tokens, and before the next job. Its grammar then starts on the masks."""
        if self.constraints:
            self.constraints.accept(self.unplanned, draft)
        self.draft, self.unplanned = draft, []

    def _append(self, token_id: int, event: Event) -> None:
        params = self.request.params
        self.tokens.append(token_id)
        event.token_ids.append(token_id)
        if token_id in self.eos_token_ids:
            event.finish_reason = "stop"
        elif token_id in self.request.stop_token_ids:
            event.finish_reason, event.stop_reason = "stop", token_id
        if params.include_stop_str_in_output or not event.finish_reason:
            event.text += self.detokenizer.add(token_id, self.output_length > params.min_tokens)
        if self.detokenizer.matched_stop:
            event.finish_reason, event.stop_reason = "stop", self.detokenizer.matched_stop
        if event.stop_reason is not None and self.request.rules and self.request.rules.must_finish:
            event.finish_reason = "length"
        if event.stop_reason == self.request.end_text:
            event.stop_reason = None
