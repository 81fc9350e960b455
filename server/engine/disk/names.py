"""The name of a prefix: a SHA-256 of its tokens, and of all else that its bits depend on."""

import hashlib
import logging
from array import array
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from corelm.configs.engine import BLOCK_SIZE
from corelm.configs.errors import StartError
from corelm.model.layers import CausalLM
from corelm.model.load.plan import ModelPlan
from corelm.model.prepared.identity import code_version, cpu_features
from corelm.model.sources.files import file_stamps
from corelm.ops.custom_op import CustomOp

logger = logging.getLogger(__name__)


def hash_of(*values: Any) -> bytes:
    return hashlib.sha256(ascii(values).encode()).digest()


def model_name(plan: ModelPlan, model: CausalLM) -> bytes:
    """It depends on no path, so replicas may each have their own copy of the weights."""
    weights = plan.prepared.remember("digest", lambda *_: _hash_weights(plan), plan.source.stamps)
    formats = plan.dtype, plan.quantization, plan.kv_dtype
    # The check at start may have replaced a kernel, so these come from the model, not the plan.
    ops = [(op.uses_kernel, op.kernels.level) for op in model.walk() if isinstance(op, CustomOp)]
    program = code_version(), cpu_features(), ops, model.stack.run_layer is CausalLM.__call__
    return hash_of(weights, plan.source.config, plan.config, formats, program)


def extend_names(names: list[bytes], tokens: Sequence[int], blocks: int) -> None:
    """names[n] is that of the first n blocks. It makes sure that there is one for `blocks`."""
    for end in range(len(names) * BLOCK_SIZE, blocks * BLOCK_SIZE + 1, BLOCK_SIZE):
        ids = array("i", tokens[end - BLOCK_SIZE : end])
        names.append(hashlib.sha256(names[-1] + ids.tobytes()).digest())


def _hash_weights(plan: ModelPlan) -> list[str]:
    logger.info("Hashing the weights, for the prefix cache on disk.")
    digests = [*map(_hash_file, paths := plan.source.weight_paths())]
    if not {*plan.source.stamps} <= {*file_stamps(paths)}:
        raise StartError("the weights' files changed while they were loaded: start again")
    return digests


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
