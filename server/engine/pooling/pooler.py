"""Makes the engine's requests for embeddings and scores, and finishes their vectors."""

import logging
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np
import torch

from corelm.configs.engine import EngineConfig
from corelm.configs.errors import RequestError, StartError, first_line
from corelm.configs.sampling import SamplingParams
from corelm.model.encoders.base import Text
from corelm.model.layers import CausalLM
from corelm.model.load.plan import ModelPlan
from corelm.model.run.runner import Runner
from corelm.ops.scaling import ScaledRMSNorm
from corelm.server.engine.pooling.in_threads import in_threads
from corelm.server.engine.pooling.prompts import Input, PromptFitter, Truncation
from corelm.server.engine.pooling.sequence import (
    PoolingRequest,
    PoolingRunner,
    PoolingSequence,
    Vector,
)
from corelm.server.engine.pooling.settings import Pooling, read_pooling
from corelm.server.engine.validation import RequestValidator
from corelm.server.text.control_tokens import ControlTokens
from corelm.server.text.jinja import apply_template

logger = logging.getLogger(__name__)

MOST_TOKENIZERS = 8  # threads for one request; a small encoder reads as fast as they tokenize
SIDES = ("query",), ("document", "passage", "corpus")  # the names of their prompts


class Task(NamedTuple):
    request: PoolingRequest
    result: Callable[[], Vector]  # once the request has ended: a row or a score for each input


class Pooler:
    """Safe to use from any thread. `most_tokens` bounds the sum of a task's prompts."""

    def __init__(
        self, pooling: Pooling, validator: RequestValidator, width: int, threads: int = 1
    ) -> None:
        self.pooling, self.validator, self.width = pooling, validator, width
        self._threads = min(threads, MOST_TOKENIZERS)
        self.max_len = min(validator.max_len, pooling.max_len or validator.max_len)
        self._factor, self._direction = 1.0, np.ones(1)  # an encoder's; `start` sets a decoder's
        self._answer_ids = [*map(self._answer_id, pooling.answers)]
        self._control_tokens = lru_cache(8)(partial(ControlTokens, validator.tokenizer))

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
        if pooling.reranks:
            raise RequestError("this model is a reranker: ask it to rerank or to score")
        dimensions = pooling.dimensions if dimensions is None else dimensions
        if dimensions is not None and not 1 <= dimensions <= self.width:
            raise RequestError(f"dimensions must be from 1 to {self.width}", "dimensions")
        if prompt_name and not all(isinstance(given, str) for given in inputs):
            raise RequestError("prompt_name needs text, not token ids", "prompt_name")
        lead, fitter = self._prompt(prompt_name), self._fitter(truncation)
        prompts = [partial(self._encode, fitter, lead, given, adds_special) for given in inputs]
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
        is_probability: bool | None = None,
        cache_salt: str | None = None,
        most_tokens: float = np.inf,
    ) -> Task:
        """One query for all documents, or one for each. An embedding model gives their cosines."""
        if len(queries) not in (1, len(documents)):
            raise RequestError("give one query, or as many as there are documents", "documents")
        fitter, pooling = self._fitter(truncation.for_documents()), self.pooling
        has_template = bool(template) or pooling.has_template
        if instruction and not (pooling.answers and has_template):
            raise RequestError("no template takes instruction: put it in the query", "instruction")
        if not pooling.reranks:
            leads = (next((n for n in names if n in pooling.prompts), None) for names in SIDES)
            query_lead, lead = map(self._prompt, leads)
            encode_query = partial(self._encode, self._fitter(truncation), query_lead)

            def encode_document(text: str) -> Text:
                return self._encode(fitter, lead, fitter.shortened(text))

            encoded = [partial(encode_query, text) for text in queries]
            encoded += [partial(encode_document, text) for text in documents]
            request = self._request(encoded, cache_salt, most_tokens, len(queries))
            return Task(request, partial(_cosines, request, len(queries), pooling.dimensions))

        def join(query: str, document: str) -> str:
            system = instruction or pooling.default_prompt
            if has_template:
                return self._render(template, system, query=query, document=document)
            return query + document

        query_encoding = lru_cache(1)(fitter.encoding)

        def encode_pair(query: str, text: str) -> Text:
            if not pooling.is_cross_encoder:
                whole = partial(join, query)
                return Text(fitter.pair(whole, fitter.shortened(text), not has_template))
            pair = fitter.typed_pair(query_encoding(pooling.default_prompt + query), text)
            return Text(pair.ids, pair.type_ids if fitter.tokenizer.spec.gives_token_types else ())

        pairs = zip([*queries] * (len(documents) // len(queries)), documents, strict=True)
        request = self._request([partial(encode_pair, *p) for p in pairs], cache_salt, most_tokens)

        def result() -> Vector:
            logits = (_vectors(request) * self._direction).sum(axis=1)
            is_chance = pooling.normalizes if is_probability is None else is_probability
            return np.exp(-np.logaddexp(0, -logits)) if is_chance else logits

        return Task(request, result)

    def _fitter(self, truncation: Truncation) -> PromptFitter:
        return PromptFitter(self.validator.tokenizer, self.max_len, truncation)

    def _prompt(self, name: str | None) -> str:
        """None stands for the checkpoint's default, and an empty name for no prompt."""
        pooling = self.pooling
        if name and name not in pooling.prompts:
            known = ", ".join(pooling.prompts) or "none"
            raise RequestError(f"prompt_name is unknown; this model has {known}", "prompt_name")
        prompt = pooling.default_prompt if name is None else pooling.prompts.get(name, "")
        if prompt and pooling.mode != "last" and not pooling.pools_prompt:
            raise RequestError(
                'include_prompt false in this model is not implemented: set prompt_name to ""',
                "prompt_name",
            )
        return prompt

    def _encode(
        self, fitter: PromptFitter, lead: str, given: Input, adds_special: bool = True
    ) -> Text:
        if not given:
            return Text([])
        if not isinstance(given, str):
            self.validator.check_ids("input", given)
            return Text(fitter.single(given, adds_special))
        if self.pooling.has_template:
            return Text(fitter.pair(lambda text: self._render(None, lead, user=text), given, False))
        return Text(fitter.single(lead + given, adds_special))

    def _render(self, template: str | None, system: str, **texts: str) -> str:
        """`texts` are by role."""
        tokenizer = self.validator.tokenizer
        control = self._control_tokens(template or tokenizer.chat_template)
        system, texts = control.escape(system), control.escape(texts)
        turns = [*[("system", system)] * bool(system), *texts.items()]
        try:
            messages = [{"role": role, "content": content} for role, content in turns]
            options = self.pooling.template_options
            prompt = apply_template(tokenizer.spec, template, messages, **options)
        except Exception as error:  # a template is a program, and may raise anything
            raise RequestError(f"the chat template failed: {first_line(error)}") from error
        if not all(text.strip() in prompt for text in texts.values()):
            raise RequestError(f"the chat template must show the roles {' and '.join(texts)}")
        return prompt

    def _request(
        self,
        encoders: Sequence[Callable[[], Text]],
        cache_salt: str | None,
        most_tokens: float,
        queries: int = 0,
    ) -> PoolingRequest:
        """If the first texts are `queries`, an error counts the documents from after them."""
        kept: list[Text] = []
        total = 0
        try:
            for text in in_threads(encoders, self._threads):
                if not text.token_ids:
                    raise RequestError("it is empty: send at least one token", "input")
                if (total := total + len(text.token_ids)) > most_tokens:
                    raise RequestError(f"{most_tokens} tokens in all are passed: split", "input")
                self.validator.check_ids("input", [max(text.token_ids)])
                kept.append(text)
        except RequestError as error:
            which = f"query {len(kept)}" if len(kept) < queries else f"input {len(kept) - queries}"
            raise RequestError(f"{which}: {error}", error.param) from error
        return PoolingRequest(
            [[*text.token_ids] for text in kept],
            SamplingParams(max_tokens=0),
            cache_salt,
            sequence_class=PoolingSequence,
            pooler=self,
            token_types=[text.token_types for text in kept],
            averages=self.pooling.mode == "mean" and not self.pooling.answers,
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


def _cosines(request: PoolingRequest, queries: int, dimensions: int | None) -> Vector:
    vectors = _unit(_vectors(request)[:, :dimensions])
    return (vectors[:queries] * vectors[queries:]).sum(axis=1)
