"""The check of an encoder's kernels at the start."""

from dataclasses import replace
from typing import Any

from corelm.model.check.at_start import PROBE_VOCABULARY, PROBE_WINDOW
from corelm.model.check.failures import report_failures
from corelm.model.check.kernels import Comparison, compare_call, usual_results
from corelm.model.encoders.base import Text
from corelm.model.load.encoder_loader import load_encoder
from corelm.ops.custom_op import CustomOp, intercept_ops

PROBE_LENGTHS = 3, 150, 37  # the longest takes several of attention's tasks and blocks


def check_encoder(plan: Any) -> list[str]:
    """Runs each kind of layer natively, and gives each op's input to its twin with a kernel.
    Returns the names of the wrong ops."""
    words = min(PROBE_VOCABULARY, plan.config.vocab_size)
    probe = replace(plan, config=replace(plan.config, window=min(plan.config.window, PROBE_WINDOW)))
    native = load_encoder(replace(probe, ops=plan.ops.without(*CustomOp.registry)), words)
    twins: dict[Any, Any] = dict(zip(native.walk(), load_encoder(probe, words).walk(), strict=True))
    comparisons: list[Comparison] = []

    def run_both(op: CustomOp, *args: Any) -> Any:
        expected = op.forward_native(*args)
        if twins[op].uses_kernel:
            comparisons.append(compare_call(twins[op], args, expected, usual_results(op, args)))
        return expected

    lengths = (min(length, plan.cache.max_len) for length in PROBE_LENGTHS)
    texts = [Text([(37 * i + length) % words for i in range(length)]) for length in lengths]
    with intercept_ops(run_both):
        list(native.run(texts, "mean"))
    return report_failures(comparisons, plan.ops.isa)
