"""The calibration tokens of each expert, also of one that the text hardly reaches."""

from torch import Tensor

from corelm.model.load.quantizing import unquantized
from corelm.model.quantize.statistics import InputMoment, MomentSum
from corelm.ops.experts import Experts
from corelm.ops.formats.weight import Weight

LEAST_TOKENS_PER_INPUT = 2  # with fewer, error feedback would fit those tokens alone
BORROWED_SIZE = 0.6  # a token that is not the expert's own counts as this large


class RoutedInputs:
    """An expert borrows the tokens that came nearest to choosing it."""

    def __init__(self, op: Experts, x: Tensor, logits: Tensor) -> None:
        self.op, self.x, ranks = op, x, op.ranks(logits)
        self.leads = ranks - ranks.topk(op.top_k).values[:, -1:]  # at least 0 where chosen
        self.least = min(len(x), LEAST_TOKENS_PER_INPUT * max(op.hidden_size, op.width))

    def moments(self, expert: int, gate_up: Weight) -> list[InputMoment]:
        """Of the inputs of its gate and up projections, and of its down projection."""
        own = int((self.leads[:, expert] >= 0).sum())
        x = self.x[self.leads[:, expert].topk(max(own, self.least)).indices]
        inputs = x, self.op.activate(x @ unquantized(gate_up).float().T, expert)
        for rows in inputs:
            rows[own:] *= BORROWED_SIZE
        return [MomentSum(self.op.kernels, rows.shape[1]).add(rows).finish() for rows in inputs]
