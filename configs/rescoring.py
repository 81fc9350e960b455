"""How much of a quantized head is computed in full (ops/formats/rescoring.py)."""

from typing import NamedTuple


class Rescoring(NamedTuple):
    """The tokens within `margin` of the largest logit.

    Counted in panels of 32 tokens that hold any, they are from `least_panels` to `most_panels`.
    """

    least_panels: int = 128
    most_panels: int = 1280
    margin: float = 13.0


def rescoring_for(bits: int | None, is_draft: bool) -> Rescoring:
    if is_draft:  # a guess needs only the likely tokens
        return Rescoring(64, 128, 8.0)
    # Above 4 bits, the default would show in the KL.
    return Rescoring() if bits == 4 else Rescoring(128, 2560, 14.0)
