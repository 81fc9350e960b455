"""Log-probabilities in the formats of completions, chat and vLLM's prompt_logprobs."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate

from corelm.model.sampling.scores import Score, Scores
from corelm.server.schema import Json
from corelm.server.text.spelling import Spelling
from corelm.server.text.tokenizer import Tokenizer

LOGPROB_FLOOR = -9999.0  # JSON has no infinity


class LogprobFormatter:
    """One for each reply."""

    def __init__(self, tokenizer: Tokenizer, tokens_as_ids: bool) -> None:
        self.spelling, self.tokens_as_ids = Spelling(tokenizer), tokens_as_ids
        self._text_offsets: dict[int, int] = defaultdict(int)  # by choice

    def for_prompt(self, prompt_scores: Sequence[Scores], alternatives: int) -> list[Json | None]:
        rows = ([scores.chosen, *scores.top[:alternatives]] for scores in prompt_scores)
        return [None, *({str(s.token_id): self._ranked(s) for s in row} for row in rows)]

    def for_chat(self, token_scores: Sequence[Scores]) -> Json:
        entries = [
            self._entry(scores.chosen) | {"top_logprobs": [*map(self._entry, scores.top)]}
            for scores in token_scores
        ]
        return {"content": entries}

    def for_completion(
        self, choice: int, token_ids: list[int], scores: Sequence[Scores | None], alternatives: int
    ) -> Json:
        """Text offsets go on from the previous call for this choice."""
        tokens, start = [*map(self._token, token_ids)], self._text_offsets[choice]
        *offsets, self._text_offsets[choice] = accumulate(map(len, tokens), initial=start)
        return {
            "tokens": tokens,
            "token_logprobs": [s and _logprob(s.chosen) for s in scores],
            "top_logprobs": [s and self._by_text(s, alternatives) for s in scores],
            "text_offset": offsets,
        }

    def _token(self, token_id: int) -> str:
        return f"token_id:{token_id}" if self.tokens_as_ids else self.spelling.token_text(token_id)

    def _ranked(self, score: Score) -> Json:
        text = self.spelling.token_text(score.token_id)
        return {"logprob": _logprob(score), "rank": score.rank, "decoded_token": text}

    def _entry(self, score: Score) -> Json:
        raw = self.spelling.token_bytes(score.token_id)
        return {"token": self._token(score.token_id), "logprob": _logprob(score), "bytes": [*raw]}

    def _by_text(self, scores: Scores, alternatives: int) -> dict[str, float]:
        """Of two tokens with the same text, the more likely one is kept."""
        best: dict[str, float] = {}
        for score in (*scores.top[:alternatives], scores.chosen):
            best.setdefault(self._token(score.token_id), _logprob(score))
        return best


def _logprob(score: Score) -> float:
    return max(score.logprob, LOGPROB_FLOOR)
