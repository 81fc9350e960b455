"""The names that a user gives in --compilation-config's custom_ops."""

import logging

from corelm.ops.custom_op import CustomOp

logger = logging.getLogger(__name__)


def warn_of_unknown_ops(entries: tuple[str, ...]) -> None:
    for entry in entries:
        if entry.startswith(("+", "-")) and entry[1:] not in CustomOp.registry:
            known = ", ".join(sorted(CustomOp.registry))
            logger.warning("custom_ops: there is no op %s. The ops: %s.", entry[1:], known)
