"""Loads experts one at a time, so that no more than one is ever held unconverted."""

from collections.abc import Mapping

import torch
from torch import Tensor

from corelm.model.load import stored
from corelm.model.load.plan import ModelPlan
from corelm.model.load.quantizing import FORMATS
from corelm.ops.custom_op import CustomOp
from corelm.ops.experts import Experts
from corelm.ops.formats.plain import Weight
from corelm.ops.formats.rounding import output_sizes
from corelm.ops.layer import Layer

Shapes = dict[str, tuple[int, ...]]


def load_experts(plan: ModelPlan, layer: Layer, input_sizes: Mapping[CustomOp, Tensor]) -> None:
    for op in layer.walk():
        if isinstance(op, Experts):
            for index in range(op.count):
                op.add_expert(*_convert(plan, op, index, input_sizes.get(op)))
                plan.checkpoint.close()


def expert_shapes(plan: ModelPlan, op: Experts, index: int) -> tuple[Shapes, Shapes]:
    """The tensors of its gate and up projections, and of its down projection, by name."""
    name, shape = f"{plan.prefix}{op.path}.{index}", (op.width, op.hidden_size)
    gate_up: Shapes = {f"{name}.gate_proj.weight": shape, f"{name}.up_proj.weight": shape}
    return gate_up, {f"{name}.down_proj.weight": shape[::-1]}


def read_expert(plan: ModelPlan, op: Experts, index: int) -> list[Tensor]:
    """Those two matrices, unquantized. Qwen3.5 stores all experts in one tensor for each."""
    read, name = plan.checkpoint.read, plan.prefix + op.path
    if f"{name}.gate_up_proj" in plan.checkpoint:
        return [
            read(f"{name}.gate_up_proj", op.count, 2 * op.width, op.hidden_size)[index].clone(),
            read(f"{name}.down_proj", op.count, op.hidden_size, op.width)[index].clone(),
        ]
    return [
        torch.cat([read(part, *shape) for part, shape in shapes.items()])
        for shapes in expert_shapes(plan, op, index)
    ]


def _convert(plan: ModelPlan, op: Experts, index: int, sizes: Tensor | None) -> list[Weight]:
    if plan.is_prequantized:
        return [stored.read_matrix(plan.checkpoint, own) for own in expert_shapes(plan, op, index)]
    gate_up, down = read_expert(plan, op, index)
    if not (bits := plan.weight_bits) or sizes is None:
        return [plan.plain(gate_up), plan.plain(down)]
    gate_up, down = gate_up.to(plan.dtype), down.to(plan.dtype)
    gate, up = output_sizes(gate_up, sizes).chunk(2)
    quantize = FORMATS[bits]
    return [quantize(op.kernels, gate_up, bits, sizes), quantize(op.kernels, down, bits, gate * up)]
