"""Checks prompts and sampling settings against the model, and makes an engine request of them."""

from collections.abc import Iterable
from dataclasses import replace
from threading import Semaphore

from corelm.configs.engine import EngineConfig
from corelm.configs.errors import PromptTooLongError, RequestError
from corelm.configs.model import eos_token_ids
from corelm.configs.sampling import SamplingParams
from corelm.model.load.plan import ModelPlan
from corelm.model.sampling.adjustments import Biases
from corelm.server.engine.constraints import compile_rules
from corelm.server.engine.generation_config import read_generation_config
from corelm.server.engine.request import EngineRequest
from corelm.server.text.grammar import Grammar, GrammarCompiler
from corelm.server.text.reply_form import PLAIN_TEXT, ReplyForm
from corelm.server.text.tokenizer import load_tokenizer


class RequestValidator:
    """Safe to use from any thread, so that slow work stays off the engine's thread."""

    def __init__(self, plan: ModelPlan, settings: EngineConfig, threads: int) -> None:
        config, max_len = plan.config, plan.cache.max_len
        self.has_head, self.short_length = plan.has_head, config.rope.short_length
        self.max_len, self.vocab_size = max_len, config.vocab_size
        self.max_logprobs = self.vocab_size if settings.max_logprobs < 0 else settings.max_logprobs
        self.tokenizer = load_tokenizer(plan, settings)
        generation = read_generation_config(plan.source.generation_config(), settings, max_len)
        self.sampling_defaults, self.max_new_tokens, ends, self._suppressed = generation
        ends += config.eos_token_ids
        ends += eos_token_ids(self.tokenizer.spec.eos_token_id, "tokenizer_config.json")
        self.eos_token_ids = frozenset(end for end in ends if 0 <= end < self.vocab_size)
        self._grammars = GrammarCompiler(
            self.tokenizer.backend, self.vocab_size, self.eos_token_ids, Semaphore(threads)
        )

    def request(
        self,
        prompts: list[list[int]],
        params: SamplingParams,
        grammar: Grammar | None = None,
        cache_salt: str | None = None,
        form: ReplyForm = PLAIN_TEXT,
    ) -> EngineRequest:
        """A `grammar` replaces the params' structured_outputs."""
        room = self.max_len - (params.max_tokens != 0)
        if keep := params.truncate_prompt_tokens:
            if keep == -1:
                keep = min(room, max(0, self.max_len - (params.max_tokens or 0)) or room)
            prompts = [prompt[-keep:] for prompt in prompts]
        self._check_sizes(prompts, params, room)
        for prompt in prompts:
            self.check_ids("prompt", prompt)
        for name in ("logit_bias", "stop_token_ids", "allowed_token_ids"):
            self.check_ids(name, getattr(params, name) or ())
        if (params.max_tokens or self.max_len) > self.max_new_tokens:
            least = min(params.min_tokens, self.max_new_tokens)
            params = replace(params, max_tokens=self.max_new_tokens, min_tokens=least)
        rules = None
        restrictions = params.structured_outputs, params.allowed_token_ids, params.bad_words
        if grammar or params.min_tokens or form.thought_limit or any(restrictions):
            rules = compile_rules(params, grammar, form, self.tokenizer, self._grammars)
        read = [*form.marks, *params.stop_strings] if params.skip_special_tokens else []
        shown = self.tokenizer.special_among(read) if read else {}
        ends = self.eos_token_ids.union(form.end_token_ids)
        biases = Biases(params.logit_bias or {}, self.vocab_size, self._suppressed)
        return EngineRequest(prompts, params, cache_salt, rules, shown, ends, biases, form.end_text)

    def _check_sizes(self, prompts: list[list[int]], params: SamplingParams, room: int) -> None:
        if not all(prompts):
            raise RequestError("the prompt is empty: send at least one token", "prompt")
        if (longest := max(map(len, prompts))) > room:
            raise PromptTooLongError(longest, self.max_len)
        for name in ("logprobs", "prompt_logprobs"):
            if (getattr(params, name) or 0) > self.max_logprobs:
                raise RequestError(
                    f"{name} is at most {self.max_logprobs}: lower it or raise --max-logprobs", name
                )

    def check_ids(self, name: str, ids: Iterable[int]) -> None:
        if not all(isinstance(i, int) and 0 <= i < self.vocab_size for i in ids):
            raise RequestError(f"{name}: token ids are from 0 to {self.vocab_size - 1}", name)
