"""Which of the served models takes a request."""

from typing import Literal

from corelm.configs.errors import RequestError
from corelm.server.engine.group import AnyEngine, Member, members_of

Job = Literal["generate", "embed", "score", "tokenize"]
ADVICE: dict[Job, str] = {
    "generate": "this checkpoint has no head to generate with: ask for embeddings or scores",
    "embed": "serve an embedding model, add one with --pooling-model, or add --runner pooling",
    "score": "serve a reranking model, add one with --pooling-model, or add --runner pooling",
}


def choose_model(engine: AnyEngine, name: str | None, job: Job, any_name: bool = False) -> Member:
    """Without a name, or with `any_name` and an unknown one, it is the best for the job."""
    members = members_of(engine)
    able = sorted(
        (m for m in members if _can(m, job, m is members[0])),
        key=lambda m: not _is_made_for(m, job),
    )
    named = next((member for member in members if name in member.settings.model_names), None)
    if named in able or (able and not named and (any_name or not name)):
        return named or able[0]
    names = " or ".join(repr(member.settings.model_names[0]) for member in able or members)
    if name and not (named or any_name):
        raise RequestError(
            f"the model {name[:200]!r} is not served here: use {names}", "model", 404
        )
    advice = f"use {names}" if able else ADVICE[job]
    if job == "generate" and not able and any(member.validator.has_head for member in members):
        advice = "only the first model generates, so put the chat model before --pooling-model"
    subject = named or members[0]
    own = subject.settings.model_names[0]
    raise RequestError(f"the model {own!r} {_kind(subject)}, and cannot {job}: {advice}", "model")


def _can(member: Member, job: Job, is_main: bool) -> bool:
    if job == "generate":
        return member.validator.has_head and is_main
    pooler = member.pooler
    return job == "tokenize" or bool(pooler and (job == "score" or not pooler.pooling.reranks))


def _is_made_for(member: Member, job: Job) -> bool:
    return job == "score" and bool(member.pooler and member.pooler.pooling.reranks)


def _kind(member: Member) -> str:
    if not member.pooler:
        return "does not pool"
    return "is a reranker" if member.pooler.pooling.reranks else "is an embedder"
