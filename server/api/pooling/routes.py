"""POST /v1/embeddings, /score and /rerank."""

import base64
from typing import Annotated, Any, Literal

import numpy as np
from fastapi import APIRouter, Response
from pydantic import AliasChoices, BeforeValidator, Field

from corelm.configs.errors import RequestError
from corelm.server.api.http.service import MAX_CHOICES, Service, ServiceArg
from corelm.server.api.pooling.reply import PoolingBody, PoolingReply
from corelm.server.engine.pooling.encoder_engine import EncoderEngine
from corelm.server.engine.pooling.pooler import Task
from corelm.server.engine.pooling.prompts import Truncation
from corelm.server.engine.pooling.sequence import Vector
from corelm.server.schema import Json, TokenIds

router = APIRouter()

JSON_BYTES = {"float": 64, "base64": 24}  # of a number as text, which is copied twice


def _texts(given: Any) -> Any:
    """One text stands for a list of one. Cohere's clients may send {"text": text}."""
    items = given if isinstance(given, list) else [given]
    return [item.get("text") if isinstance(item, dict) else item for item in items]


Texts = Annotated[
    list[str], Field(min_length=1, max_length=MAX_CHOICES, fail_fast=True), BeforeValidator(_texts)
]


class EmbeddingBody(PoolingBody):
    not_implemented = PoolingBody.not_implemented | {"messages": None, "embed_dtype": "float32"}
    job = "embed"

    input: (
        str
        | TokenIds
        | Annotated[list[str], Field(fail_fast=True)]
        | Annotated[list[TokenIds], Field(fail_fast=True)]
    )
    encoding_format: Literal["float", "base64"] = "float"
    endianness: Literal["native", "little"] = "little"
    dimensions: int | None = None
    normalize: bool | None = None
    prompt_name: str | None = None
    add_special_tokens: bool = True


class PairsBody(PoolingBody):
    not_implemented = PoolingBody.not_implemented | dict.fromkeys(
        [
            "max_tokens_per_query",
            "max_chunks_per_doc",
            "rank_fields",
            "prompt_name",
        ]
    )

    job = "score"

    instruction: str | None = None
    max_tokens_per_doc: int | None = Field(None, ge=0)  # 0 for no limit

    def truncation(self) -> Truncation:
        return super().truncation()._replace(per_document=self.max_tokens_per_doc)

    def task(self, service: Service, queries: list[str], documents: list[str]) -> Task:
        pooler = self.pooler(service)
        is_main = pooler.validator is service.validator  # the flag's template is for that model
        template = service.settings.chat.chat_template if is_main else None
        if template and isinstance(self.engine(service), EncoderEngine):
            raise RequestError("an encoder has no use for --chat-template: serve it without one")
        return pooler.score(
            queries,
            documents,
            instruction=self.instruction,
            template=template,
            is_probability=self.use_activation,
            **self.options(),
        )


class ScoreBody(PairsBody):
    queries: Texts = Field(validation_alias=AliasChoices("queries", "text_1", "data_1"))
    documents: Texts = Field(
        validation_alias=AliasChoices("documents", "text_2", "data_2", "items")
    )


class RerankBody(PairsBody):
    query: str
    documents: Texts
    top_n: int = Field(0, ge=0)  # 0 for all
    return_documents: bool = True


def _refuse_foreign_ids(inputs: list[Any], special: list[int]) -> None:
    """LangChain sends the ids of OpenAI's tokenizer, and a large vocabulary would take them."""
    ends = {*special[:1], *special[-1:]}
    for index, given in enumerate(inputs):
        if given and not isinstance(given, str) and not ends <= {given[0], given[-1]}:
            raise RequestError(
                f"input {index}: these token ids lack this model's special tokens, {special}, so "
                "they may be another tokenizer's: send text (in LangChain, set "
                "check_embedding_ctx_length=False), or set add_special_tokens to false",
                "input",
            )


@router.post("/v1/embeddings")
def create_embeddings(body: EmbeddingBody, service: ServiceArg) -> Response:
    pooler, given = body.pooler(service), body.input
    is_single = not given or isinstance(given, str) or isinstance(given[0], int)
    inputs: list[Any] = [given] if is_single else list(given)
    if len(inputs) > MAX_CHOICES:
        raise RequestError(f"send at most {MAX_CHOICES} inputs at a time", "input")
    if body.add_special_tokens and isinstance(body.engine(service), EncoderEngine):
        _refuse_foreign_ids(inputs, pooler.validator.tokenizer.encode(""))
    task = pooler.embed(
        inputs,
        dimensions=body.dimensions,
        normalizes=body.use_activation if body.normalize is None else body.normalize,
        prompt_name=body.prompt_name,
        adds_special=body.add_special_tokens,
        **body.options(),
    )

    def encoded(row: Any) -> Any:
        return row if body.encoding_format == "float" else base64.b64encode(row).decode()

    def fields(vectors: Vector) -> Json:
        rows = enumerate(map(encoded, vectors.astype("<f4")))
        data = [{"object": "embedding", "index": i, "embedding": row} for i, row in rows]
        return {"object": "list", "data": data}

    return PoolingReply(service, body, task, "embd", fields, JSON_BYTES[body.encoding_format])


@router.post("/score")
@router.post("/v1/score")
def score(body: ScoreBody, service: ServiceArg) -> Response:
    def fields(scores: Vector) -> Json:
        data = [{"object": "score", "index": i, "score": s} for i, s in enumerate(scores.tolist())]
        return {"object": "list", "data": data}

    task = body.task(service, body.queries, body.documents)
    return PoolingReply(service, body, task, "score", fields)


@router.post("/rerank")
@router.post("/v1/rerank")
@router.post("/v2/rerank")
def rerank(body: RerankBody, service: ServiceArg) -> Response:
    def fields(scores: Vector) -> Json:
        results = []
        for index in np.argsort(-scores, kind="stable")[: body.top_n or None].tolist():
            shown = {"document": {"text": body.documents[index]}} if body.return_documents else {}
            results.append({"index": index, "relevance_score": float(scores[index]), **shown})
        return {"results": results}

    task = body.task(service, [body.query], body.documents)
    return PoolingReply(service, body, task, "rerank", fields)
