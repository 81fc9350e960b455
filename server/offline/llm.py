"""LLM: generation, chat, embeddings and scores from Python."""

import operator
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, lru_cache, partial
from itertools import count
from numbers import Integral
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from tqdm import tqdm

from corelm.configs.chat import ChatConfig
from corelm.configs.errors import RequestError
from corelm.configs.flag_values import template_text
from corelm.configs.pooling import PoolingParams
from corelm.configs.sampling import SamplingParams
from corelm.server.chat.conversation import Conversation
from corelm.server.chat.template import ChatTemplate
from corelm.server.engine.choice import Job, choose_model
from corelm.server.engine.group import start_engine
from corelm.server.engine.pooling.pooler import Pooler, Task
from corelm.server.engine.pooling.prompts import Truncation
from corelm.server.engine.request import EngineRequest, Event, fold
from corelm.server.offline.keywords import engine_settings
from corelm.server.offline.outputs import (
    EmbeddingOutput,
    Pooled,
    PoolingRequestOutput,
    RequestOutput,
    ScoringOutput,
    request_output,
)
from corelm.server.text.reply_form import PLAIN_TEXT, ReplyForm

# Text, token ids, {"prompt": text} or {"prompt_token_ids": ids}.
Prompt = str | Sequence[int] | Mapping[str, Any]
Messages = Sequence[Mapping[str, Any]]
Params = SamplingParams | Sequence[SamplingParams] | None
Progress = bool | Callable[..., Any]  # whether to show a bar on a terminal, or a tqdm of your own
UNUSED_KEYWORDS = ("lora_request", "priority", "tokenization_kwargs", "mm_processor_kwargs")


class LLM:
    """Keywords are the engine flags of `serve`, with underscores. Threads take turns at it."""

    def __init__(self, model: str | os.PathLike[str], **settings: Any) -> None:
        self._chat_template = settings.pop("chat_template", None)
        self._engine = engine = start_engine(engine_settings(os.fspath(model), settings))
        engine.team.release_caller()
        self._tokenizer = tokenizer = engine.validator.tokenizer
        self._load_pretrained = cache(partial(_load_pretrained, tokenizer.folder))
        self._templates = lru_cache(lambda t: ChatTemplate(tokenizer, ChatConfig(chat_template=t)))
        self._process, self._turn, self._numbers = os.getpid(), threading.Lock(), count()

    def get_tokenizer(self) -> Any:
        """transformers' own."""
        return self._load_pretrained()

    def get_default_sampling_params(self) -> SamplingParams:
        return SamplingParams(**self._engine.validator.sampling_defaults)

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: Params = None,
        *,
        use_tqdm: Progress = True,
        **others: Any,
    ) -> list[RequestOutput]:
        """One result for each prompt, in order. Without params, the model's own defaults apply."""
        _refuse(others)
        return self._generate(_as_batch(prompts), sampling_params, use_tqdm, PLAIN_TEXT)

    def chat(
        self,
        messages: Messages | Sequence[Messages],
        sampling_params: Params = None,
        use_tqdm: Progress = True,
        *,
        chat_template: str | None = None,
        chat_template_content_format: str = "auto",
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **others: Any,
    ) -> list[RequestOutput]:
        """For one conversation or several. As in vLLM, a reply's text is not parsed."""
        _refuse(others)
        choose_model(self._engine, None, "generate")
        if chat_template_content_format not in ("auto", "string"):
            raise RequestError("chat_template_content_format must be auto or string")
        source = chat_template or self._chat_template
        template = self._templates(source and template_text(str(source)))
        options = {
            "tools": tools,
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
            "chat_template_kwargs": chat_template_kwargs,
        }
        if isinstance(messages, Mapping | str):
            raise RequestError("messages is a list of messages, or a list of such lists")
        chats = [messages] if not messages or isinstance(messages[0], Mapping) else messages
        prompts: list[str | list[int]] = []
        for index, chat in enumerate(chats):
            with _blaming(index, len(chats)):
                prompts.append(
                    template.render(Conversation.model_validate(options | {"messages": chat}))
                )
        form = ReplyForm(end_token_ids=template.end_token_ids, end_text=template.end_text)
        return self._generate(prompts, sampling_params, use_tqdm, form)

    def embed(
        self,
        prompts: Prompt | Sequence[Prompt],
        *,
        pooling_params: PoolingParams | None = None,
        truncate_prompt_tokens: int | None = None,
        prompt_name: str | None = None,
        use_tqdm: Progress = True,
        **others: Any,
    ) -> list[PoolingRequestOutput[EmbeddingOutput]]:
        """One result for each prompt, in order."""
        _refuse(others)
        params = pooling_params or PoolingParams()
        task = self._pooler("embed").embed(
            _as_batch(prompts),
            Truncation(truncate_prompt_tokens or params.truncate_prompt_tokens),
            dimensions=params.dimensions,
            prompt_name=prompt_name,
            normalizes=params.use_activation,
        )
        return self._pool(task, use_tqdm, lambda row: EmbeddingOutput(row.astype("f4").tolist()))

    def score(
        self,
        queries: str | Sequence[str],
        documents: str | Sequence[str],
        /,
        *,
        pooling_params: PoolingParams | None = None,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: Progress = True,
        chat_template: str | None = None,
        max_tokens_per_doc: int | None = None,
        **others: Any,
    ) -> list[PoolingRequestOutput[ScoringOutput]]:
        """One result for each document. Give one query for all, or one for each."""
        _refuse(others)
        params, source = pooling_params or PoolingParams(), chat_template or self._chat_template
        queries, documents = ([t] if isinstance(t, str) else list(t) for t in (queries, documents))
        if (max_tokens_per_doc or 0) < 0:
            raise RequestError("max_tokens_per_doc must be at least 0", "max_tokens_per_doc")
        if params.dimensions or not (queries and documents):
            raise RequestError("score takes at least one query and document, and no dimensions")
        pooler = self._pooler("score")
        if not (chat_template or pooler.validator is self._engine.validator):
            source = None  # LLM's own template is for its first model
        task = pooler.score(
            queries,
            documents,
            Truncation(
                truncate_prompt_tokens or params.truncate_prompt_tokens,
                per_document=max_tokens_per_doc,
            ),
            template=source and template_text(str(source)),
            is_probability=params.use_activation,
        )
        return self._pool(task, use_tqdm, lambda score: ScoringOutput(float(score)))

    def _pooler(self, job: Job) -> Pooler:
        try:
            pooler = choose_model(self._engine, None, job).pooler
        except RequestError as error:
            raise RequestError(str(error).replace("--runner pooling", 'runner="pooling"')) from None
        assert pooler
        return pooler

    def _pool(
        self, task: Task, use_tqdm: Progress, output: Callable[[Any], Pooled]
    ) -> list[PoolingRequestOutput[Pooled]]:
        if not task.request.prompts:
            return []
        self._run_in_turn([task.request], use_tqdm, "Pooling")
        results = task.result()
        return [
            PoolingRequestOutput(output(result), ids, str(next(self._numbers)))
            for result, ids in zip(results, task.request.prompts[-len(results) :], strict=True)
        ]

    def _generate(
        self, batch: list[str | list[int]], params: Params, use_tqdm: Progress, form: ReplyForm
    ) -> list[RequestOutput]:
        choose_model(self._engine, None, "generate")
        adds_special = form is PLAIN_TEXT  # a template adds its own
        params = params or self.get_default_sampling_params()
        each = [params] * len(batch) if isinstance(params, SamplingParams) else params
        if len(each) != len(batch) or not all(isinstance(own, SamplingParams) for own in each):
            raise RequestError("give one SamplingParams, or one for each prompt")
        requests = []
        for index, (prompt, own) in enumerate(zip(batch, each, strict=True)):
            with _blaming(index, len(batch)):
                ids = (
                    self._tokenizer.encode(prompt, adds_special)
                    if isinstance(prompt, str)
                    else prompt
                )
                # The copy is checked again, as fields may have been set since.
                requests.append(self._engine.validator.request([ids], replace(own), form=form))
        events = self._run_in_turn(requests, use_tqdm, "Generating")
        return [
            request_output(self._tokenizer, str(next(self._numbers)), prompt, r, fold(r, events[r]))
            for prompt, r in zip(batch, requests, strict=True)
        ]

    def _run_in_turn(
        self, requests: list[EngineRequest], use_tqdm: Progress, action: str
    ) -> dict[EngineRequest, list[Event]]:
        if os.getpid() != self._process:
            raise RuntimeError(
                "an LLM cannot be used after a fork, which leaves its threads behind: start "
                "processes with multiprocessing's spawn method, and make an LLM in each"
            )
        bar = use_tqdm if callable(use_tqdm) else partial(tqdm, disable=None if use_tqdm else True)
        with self._turn, bar(total=sum(r.choices for r in requests), desc=action) as progress:
            return self._run(requests, progress.update)

    def _run(
        self, requests: list[EngineRequest], count_finished: Callable[[int], object]
    ) -> dict[EngineRequest, list[Event]]:
        engine = self._engine
        engine.team.resize(engine.team.most)
        events: dict[EngineRequest, list[Event]] = {request: [] for request in requests}
        try:
            for request in requests:
                engine.add(request)
            while not engine.is_idle:
                for event in engine.step():
                    if event.error:
                        raise event.error
                    events[event.request].append(event)
                    if event.finish_reason:
                        count_finished(1)
        except BaseException:
            engine.reset()
            raise
        finally:
            engine.team.release_caller()
        return events


@contextmanager
def _blaming(index: int, total: int) -> Iterator[None]:
    """Makes an error say which of several prompts it is about."""
    which = f"prompt {index}: " if total > 1 else ""
    try:
        yield
    except RequestError as error:
        raise RequestError(f"{which}{error}", error.param, error.status) from error
    except ValidationError as error:
        problem = error.errors()[0]
        raise RequestError(
            f"{which}{'.'.join(map(str, problem['loc']))}: {problem['msg']}"
        ) from error


def _refuse(keywords: Mapping[str, Any]) -> None:
    for name, value in keywords.items():
        if name not in UNUSED_KEYWORDS:
            raise TypeError(f"there is no keyword {name}")
        if any(value) if isinstance(value, list) else value:
            raise RequestError(f"{name} is not implemented: leave it out", name)


def _as_batch(prompts: Any) -> list[str | list[int]]:
    is_single = isinstance(prompts, str | Mapping) or (
        len(prompts) and isinstance(prompts[0], Integral)
    )
    batch: list[str | list[int]] = []
    for prompt in [prompts] if is_single else prompts:
        if isinstance(prompt, Mapping):
            prompt = {key: value for key, value in prompt.items() if value is not None}
            if list(prompt) not in (["prompt"], ["prompt_token_ids"]):
                raise RequestError(
                    "a prompt's dict holds either prompt or prompt_token_ids", "prompt"
                )
            [prompt] = prompt.values()
        batch.append(prompt if isinstance(prompt, str) else [*map(operator.index, prompt)])
    return batch


def _load_pretrained(folder: Path) -> Any:
    from corelm.server.text.pretrained import load_pretrained  # transformers is slow to import

    return load_pretrained(folder)
