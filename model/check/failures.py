"""Tells the user of kernels that have failed the check at start."""

import logging
from collections.abc import Iterable

from corelm.model.check.kernels import Comparison
from corelm.ops.runtime.isa import FALLBACKS

logger = logging.getLogger(__name__)


def report_failures(comparisons: Iterable[Comparison], isa: str) -> list[str]:
    """Returns the names of the wrong ops."""
    failures: dict[str, Comparison] = {}
    for comparison in comparisons:
        if comparison.failed:
            failures.setdefault(comparison.op, comparison)
    for failure in failures.values():
        logger.warning(
            "WRONG KERNEL: %s (%s) %s at %s. %s runs instead, which is slower. "
            "Please report this, with your CPU and model.",
            failure.op,
            isa,
            failure.raised or f"is off by {failure.error:.2g} of the largest value",
            failure.where,
            f"The level {lower}" if (lower := FALLBACKS.get(isa)) else "Its native form",
        )
    return list(failures)
