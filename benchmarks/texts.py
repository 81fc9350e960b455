"""Passages of Python's language reference, from a few words to a page."""

import random
from pydoc_data.topics import topics


def mixed_texts(count: int) -> list[str]:
    words, rng = " ".join(topics.values()).split(), random.Random(0)
    spans = ((rng.randrange(len(words) - 300), int(5 * 60 ** rng.random())) for _ in range(count))
    return [" ".join(words[start : start + length]) for start, length in spans]
