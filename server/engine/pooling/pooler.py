"""Makes the engine's requests for embeddings and scores, and finishes their vectors."""

import logging
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from corelm.configs.engine import EngineConfig
from corelm.configs.errors import RequestError, StartError, first_line
from corelm.configs.sampling import SamplingParams
from corelm.model.layers import CausalLM
from corelm.model.load.plan import ModelPlan
from corelm.model.run.runner import Runner
from corelm.ops.scaling import ScaledRMSNorm
from corelm.server.engine.pooling.prompts import Input, PromptFitter, Truncation
from corelm.server.engine.pooling.sequence import (
    PoolingRequest,
    PoolingRunner,
    PoolingSequence,
    Vector,
)
from corelm.server.engine.pooling.settings import Pooling, read_pooling
from corelm.server.engine.validation import RequestValidator

logger = logging.getLogger(__name__)

NO_POOLING = (
    "this model does not pool: serve an embedding or reranking model, or add --runner pooling"
)


class Task(NamedTuple):
    request: PoolingRequest
    result: Callable[[], Vector]  # once the request has ended: a row or a score for each input


class Pooler:
    """Safe to use from any thread. `most_tokens` bounds the sum of a task's prompts."""

    def __init__(self, pooling: Pooling, validator: RequestValidator, width: int) -> None:
        self.pooling, self.validator, self.width = pooling, validator, width
        self.max_len = min(validator.max_len, pooling.max_len or validator.max_len)
        self._answer_ids = [*map(self._answer_id, pooling.answers)]

    @classmethod
    def of(
        cls, plan: ModelPlan, settings: EngineConfig, validator: RequestValidator
    ) -> "Pooler | None":
        pooling = read_pooling(plan, settings.pooler_config)
        if pooling is None:
            return None
        if pooling.answers and not (validator.has_head or plan.config.tied_head):
            raise StartError("a reranker needs its lm_head, which this checkpoint lacks")
        logger.info("It reranks." if pooling.answers else f"It embeds, by {pooling.mode} pooling.")
        return cls(pooling, validator, plan.config.hidden_size)

    @torch.inference_mode()
    def start(self, model: CausalLM) -> Runner:
        # Such a norm has the head's factor in it, which is no part of a hidden state.
        self._factor = model.norm.factor if isinstance(model.norm, ScaledRMSNorm) else 1
        if self._answer_ids:
            ids = torch.tensor(self._answer_ids, dtype=torch.int32)
            *no, yes = model.lm_head.weight.rows(ids).double().numpy()
            self._direction = yes - sum(no)
        return PoolingRunner(model)

    def embed(
        self,
        inputs: Sequence[Input],
        truncation: Truncation,
        *,
        dimensions: int | None = None,
        normalizes: bool | None = None,
        prompt_name: str | None = None,
        adds_special: bool = True,
        cache_salt: str | None = None,
        most_tokens: float = np.inf,
    ) -> Task:
        pooling = self.pooling
        if pooling.answers:
            raise RequestError("this model is a reranker: ask it to rerank or to score")
        dimensions = pooling.dimensions if dimensions is None else dimensions
        if dimensions is not None and not 1 <= dimensions <= self.width:
            raise RequestError(f"dimensions must be from 1 to {self.width}", "dimensions")
        lead, fitter = self._prompt(prompt_name), self._fitter(truncation)
        led = (lead + given if isinstance(given, str) and given else given for given in inputs)
        prompts = (fitter.single(given, adds_special) for given in led)
        request = self._request(prompts, cache_salt, most_tokens)

        def result() -> Vector:
            vectors = _vectors(request)[:, :dimensions] / self._factor
            is_unit = pooling.normalizes if normalizes is None else normalizes
            return _unit(vectors) if is_unit else vectors

        return Task(request, result)

    def score(
        self,
        queries: Sequence[str],
        documents: Sequence[str],
        truncation: Truncation,
        *,
        instruction: str | None = None,
        template: str | None = None,
        is_probability: bool = True,
        cache_salt: str | None = None,
        most_tokens: float = np.inf,
    ) -> Task:
        """One query for all documents, or one for each. An embedding model gives their cosines."""
        if len(queries) not in (1, len(documents)):
            raise RequestError("give one query, or as many as there are documents", "documents")
        fitter, pooling = self._fitter(truncation), self.pooling
        if instruction and not (pooling.answers and (template or pooling.has_pair_template)):
            raise RequestError("no template takes instruction: put it in the query", "instruction")
        if not pooling.answers:
            limits: Any = {"cache_salt": cache_salt, "most_tokens": most_tokens}
            task = self.embed([*queries, *documents], truncation, normalizes=True, **limits)
            return Task(task.request, partial(_cosines, task, len(queries)))
        has_template = bool(template) or pooling.has_pair_template
        join = partial(self._render, template, instruction) if has_template else str.__add__
        pairs = zip([*queries] * (len(documents) // len(queries)), documents, strict=True)
        prompts = (fitter.pair(partial(join, q), text, not has_template) for q, text in pairs)
        request = self._request(prompts, cache_salt, most_tokens)

        def result() -> Vector:
            logits = (_vectors(request) * self._direction).sum(axis=1)
            return np.exp(-np.logaddexp(0, -logits)) if is_probability else logits

        return Task(request, result)

    def _fitter(self, truncation: Truncation) -> PromptFitter:
        return PromptFitter(self.validator.tokenizer, self.max_len, truncation)

    def _prompt(self, name: str | None) -> str:
        pooling = self.pooling
        if name and name not in pooling.prompts:
            known = ", ".join(pooling.prompts) or "none"
            raise RequestError(f"prompt_name is unknown; this model has {known}", "prompt_name")
        prompt = pooling.prompts[name] if name else pooling.default_prompt
        if prompt and pooling.mode == "mean" and not pooling.pools_prompt:
            raise RequestError(
                "a prompt that the mean leaves out is not implemented", "prompt_name"
            )
        return prompt

    def _render(self, template: str | None, instruction: str | None, query: str, text: str) -> str:
        system = instruction or self.pooling.default_prompt
        turns = [("system", system)] * bool(system) + [("query", query), ("document", text)]
        try:
            prompt: str = self.validator.tokenizer.pretrained.apply_chat_template(
                [{"role": role, "content": content} for role, content in turns],
                chat_template=template,
                tokenize=False,
                **self.pooling.template_options,
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise RequestError(f"the chat template failed: {first_line(error)}") from error
        if query.strip() not in prompt or text.strip() not in prompt:
            raise RequestError("the chat template must show the roles query and document")
        return prompt

    def _request(
        self, prompts: Iterable[list[int]], cache_salt: str | None, most_tokens: float
    ) -> PoolingRequest:
        kept, total = [], 0
        for prompt in prompts:
            if not prompt:
                raise RequestError("an input is empty: send at least one token", "input")
            if (total := total + len(prompt)) > most_tokens:
                raise RequestError(
                    f"inputs have at most {most_tokens} tokens in all: split", "input"
                )
            self.validator.check_ids("input", prompt)
            kept.append(prompt)
        averages = self.pooling.mode == "mean" and not self.pooling.answers
        params = SamplingParams(max_tokens=0)
        return PoolingRequest(
            kept, params, cache_salt, sequence_class=PoolingSequence, averages=averages
        )

    def _answer_id(self, answer: int | str) -> int:
        backend = self.validator.tokenizer.backend
        token_id = answer if isinstance(answer, int) else backend.token_to_id(str(answer))
        if token_id is None or not 0 <= token_id < self.validator.vocab_size:
            raise StartError(f"a reranker's answer must be one token, and {answer!r} is not")
        return int(token_id)


def _vectors(request: PoolingRequest) -> Vector:
    return np.stack([request.vectors[choice] for choice in range(request.choices)])


def _unit(vectors: Vector) -> Vector:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)


def _cosines(task: Task, queries: int) -> Vector:
    vectors = task.result()
    return (vectors[:queries] * vectors[queries:]).sum(axis=1)
