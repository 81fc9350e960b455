"""From a plan to a checked, warm decoder."""

import ctypes
import logging
import time
from dataclasses import replace

import torch

from corelm.configs.errors import StartError, first_line
from corelm.configs.ops import OpConfig
from corelm.model.check.at_start import check_kernels, check_replay
from corelm.model.check.kernels import named_ops
from corelm.model.layers import Decoder
from corelm.model.load.builder import Builder
from corelm.model.run.compile import compile_layers
from corelm.ops import CustomOp

logger = logging.getLogger(__name__)


@torch.inference_mode()
def load_decoder(build: Builder) -> Decoder:
    started = time.perf_counter()
    wrong = check_kernels(build)
    logger.info("Kernels checked against native forms in %.2f s.", time.perf_counter() - started)
    return build_decoder(replace(build, ops=build.ops.without(*wrong)))


def build_decoder(build: Builder) -> Decoder:
    ops = build.ops
    for name, op in CustomOp.registry.items():
        if ops.compiled and op.has_memory and not op.kernel_runs_under(ops):
            logger.warning("Native %s cannot be compiled, so the model runs eagerly.", name)
            ops = replace(ops, compiled=False)
    decoder = Decoder(replace(build, ops=ops), show_progress=True)
    build.checkpoint.refuse_leftovers()
    if ops.compiled:
        logger.info("Compiling. This is cached; --enforce-eager skips it.")
        try:
            compile_layers(decoder, build.first_of_each_kind)
        except Exception as error:  # a full disk or a broken compiler, under many names
            raise StartError(
                f"torch.compile failed ({first_line(error)}): use --enforce-eager, "
                "or set TORCHINDUCTOR_CACHE_DIR to a folder with room"
            ) from error
    decoder.stack.replays = check_replay(decoder, build)
    _log_dispatch(decoder, ops)
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)  # glibc would keep what loading has freed
    return decoder


def _log_dispatch(decoder: Decoder, ops: OpConfig) -> None:
    runners: dict[str, set[str]] = {}
    for _, op in named_ops(decoder):
        in_graph = ops.compiled and op is not decoder.lm_head
        native = "Inductor" if in_graph else "native torch"
        runners.setdefault(f"C++ {ops.isa}" if op.uses_kernel else native, set()).add(op.name)
    mode = "torch.compile" if ops.compiled else "eager"
    replay = "on" if decoder.stack.replays else "off"
    logger.info("Mode: %s. Threads: %d. Step replay: %s.", mode, torch.get_num_threads(), replay)
    for runner, names in sorted(runners.items()):
        logger.info("%s: %s", runner, ", ".join(sorted(names)))
