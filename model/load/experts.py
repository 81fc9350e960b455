"""Loads experts one at a time, so that no more than one is ever held unconverted."""

from collections.abc import Callable
from itertools import chain

from corelm.model.load.plan import ModelPlan
from corelm.model.sources.experts import expert_shapes
from corelm.ops.experts import Experts
from corelm.ops.formats.weight import Weight


def load_experts(
    plan: ModelPlan, op: Experts, convert: Callable[[Experts, list[Weight]], list[Weight]]
) -> None:
    for index in range(op.count):
        op.add_expert(index, *convert(op, read_expert(plan, op, index)))
        plan.source.close()


def read_expert(plan: ModelPlan, op: Experts, index: int) -> list[Weight]:
    name, shape = plan.prefix + op.path, (op.count, op.width, op.hidden_size)
    return [*map(plan.as_weight, plan.source.expert(name, index, shape, plan.kernels))]


def matrix_names(plan: ModelPlan, op: Experts) -> list[str]:
    """Of its first expert."""
    return [*chain(*expert_shapes(plan.prefix + op.path, 0, op.width, op.hidden_size))]
