"""Estimates the memory of a reply."""

from corelm.server.engine.request import EngineRequest
from corelm.server.engine.worker import MOST_UNREAD

# A score's bytes include its JSON.
CHOICE_BYTES, TOKEN_BYTES, EVENT_BYTES, SCORE_BYTES, BIAS_BYTES = 8192, 48, 512, 512, 128
UNREAD_BYTES = MOST_UNREAD * EVENT_BYTES  # of a stream that waits for its reader


def waiting_bytes(request: EngineRequest) -> int:
    params = request.params
    per_token = TOKEN_BYTES + scores_bytes(params.prompt_logprobs)
    choices = params.n * sum(CHOICE_BYTES + per_token * len(ids) for ids in request.prompts)
    return choices + BIAS_BYTES * len(params.logit_bias or ())


def scores_bytes(alternatives: int | None) -> int:
    return 0 if alternatives is None else SCORE_BYTES * (1 + alternatives)
