"""Times each of Qwen3's kernels at Qwen3-0.6B's sizes, against this machine's measured limits.

A kernel's share is of the nearer limit, memory or arithmetic. Weights and caches are cycled
through enough copies that they come from memory, as in a real step. The limit of arithmetic is that
of vector instructions, which AMX exceeds.
Run it as `python -m benchmarks.roofline`.
"""

import argparse
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from pathlib import Path
from typing import NamedTuple

import torch

from corelm.configs.engine import BLOCK_SIZE
from corelm.configs.ops import OpConfig
from corelm.model.run.batch import Chunk, flatten
from corelm.ops.activation import SiluAndMul
from corelm.ops.runtime.isa import choose_level
from tests.ops import build

HIDDEN, MLP, HEADS, KV_HEADS, HEAD_SIZE, VOCAB = 1024, 3072, 16, 8, 128, 151936
WEIGHT_BYTES = {
    None: 1.5,
    8: 1.016,
    5: 0.633,
    4: 0.578,
    "stored 4": 0.508,
}  # by bits, scales included
COLD_BYTES = 400e6  # beyond any last-level cache


class Case(NamedTuple):
    name: str
    calls: list[Callable[[], object]]
    bytes_read: float  # by one call
    operations: float
    is_int8: bool = False  # its arithmetic


def weight(outputs: int, inputs: int) -> torch.Tensor:
    return (torch.randn(outputs, inputs) * 0.03).bfloat16()


def linear_cases(config: OpConfig) -> Iterator[Case]:
    for bits, (outputs, inputs) in product(WEIGHT_BYTES, ((2 * MLP, HIDDEN), (HIDDEN, MLP))):
        matrix, size = weight(outputs, inputs), outputs * inputs
        stored = size * WEIGHT_BYTES[bits]
        layers = [build.linear(config, matrix, None, bits) for _ in range(int(COLD_BYTES / stored))]
        for rows in (1, 4, 16, 192):
            calls = [partial(op, torch.randn(rows, inputs)) for op in layers[: 4000 // rows]]
            name = f"{f'{bits}-bit' if bits else 'exact'} linear {inputs}>{outputs}, {rows} rows"
            yield Case(name, calls, stored, 2 * rows * size, bool(bits))


def head_cases(config: OpConfig) -> Iterator[Case]:
    head, size = build.vocab_head(config, weight(VOCAB, HIDDEN)), VOCAB * HIDDEN
    for rows, top_k in ((1, 0), (1, 1), (1, 20), (16, 1)):
        calls = [partial(head, torch.randn(rows, HIDDEN), top_k) for _ in range(3)]
        name = f"head, {f'top {top_k}' if top_k else 'all'}, {rows} rows"
        yield Case(name, calls, size * (1 if top_k else 1.5), 2 * rows * size)


def attention_cases(config: OpConfig, dtype: torch.dtype) -> Iterator[Case]:
    blocks = 4096 // BLOCK_SIZE
    layers = [build.paged_attention(config, KV_HEADS, HEAD_SIZE, blocks, dtype) for _ in range(24)]
    token_bytes = layers[0].cache.nbytes / 4096
    for layer in layers:
        layer.cache.data.copy_(torch.randn(layer.cache.data.shape[1:]))
        layer.cache.scales.fill_(1)
    for sequences, new, length in ((1, 1, 4096), (16, 1, 256), (1, 192, 512), (1, 192, 4096)):
        tables = torch.arange(blocks).view(sequences, -1).tolist()
        _, layout, _ = flatten([Chunk([0] * new, length - new, table, 0) for table in tables])
        qkv = [torch.randn(sequences * new, n, HEAD_SIZE) for n in (HEADS, KV_HEADS, KV_HEADS)]
        yield Case(
            f"{'int8 ' * (dtype == torch.int8)}attention, {sequences} x {new} at {length}",
            [partial(layer, *qkv, layout) for layer in layers[: 1024 // new]],
            sequences * length * token_bytes,
            sequences * new * (length - new / 2) * 4 * HEADS * HEAD_SIZE,
        )


def small_cases(config: OpConfig) -> Iterator[Case]:
    """These work in cache, so they may pass the limit of memory. Bytes written count too."""
    rows = 192
    x, wide = torch.randn(rows, HIDDEN), torch.randn(rows, 2 * MLP)
    heads, positions = x.view(rows, -1, HEAD_SIZE), torch.arange(rows, dtype=torch.int32)
    rotary = build.rotary_embedding(config, HEAD_SIZE, [0.5] * (HEAD_SIZE // 2), rows)
    for name, call, size in (
        ("rms_norm", partial(build.rms_norm(config, torch.ones(HIDDEN), 1e-6), x, x), 4 * x.nbytes),
        ("rotary_embedding", partial(rotary, heads, heads, positions, positions), 4 * x.nbytes),
        ("silu_and_mul", partial(SiluAndMul(config), wide), 1.5 * wide.nbytes),
    ):
        yield Case(f"{name}, {rows} rows", [call] * 10, size, 0)


GROUPS = {
    "linear": linear_cases,
    "head": head_cases,
    "attention": partial(attention_cases, dtype=torch.bfloat16),
    "int8-attention": partial(attention_cases, dtype=torch.int8),
    "small": small_cases,
}


def measure_limits() -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        source, program = Path(__file__).with_name("limits.c"), Path(folder, "limits")
        subprocess.run(
            ["cc", "-O2", "-march=native", "-fopenmp", source, "-o", program], check=True
        )
        lines = subprocess.check_output([program], text=True).splitlines()
    return {name: float(value) for name, value in map(str.split, lines)}


def seconds_per_call(case: Case) -> float:
    rounds = []
    for _ in range(7):
        start = time.perf_counter()
        for call in case.calls:
            call()
        rounds.append((time.perf_counter() - start) / len(case.calls))
    return statistics.median(rounds)


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--isa", default="auto")
    parser.add_argument("--only", nargs="+", choices=GROUPS, default=GROUPS)
    args = parser.parse_args()
    config, limits = OpConfig(choose_level(args.isa)), measure_limits()
    bandwidth = limits["read_gb_s"]
    arithmetic = limits["bf16_gflops" if config.isa == "avx512_bf16" else "fp32_gflops"]
    print(f"{config.isa}, {torch.get_num_threads()} threads: {limits}")
    print(f"{'kernel':38}{'microseconds':>13}{'GB/s':>7}{'GFLOPS':>8}{'of limit':>10}")
    for group in args.only:
        for case in GROUPS[group](config):
            seconds = seconds_per_call(case)
            read, computed = case.bytes_read / seconds / 1e9, case.operations / seconds / 1e9
            peak = limits["int8_gops"] if case.is_int8 else arithmetic
            share = max(read / bandwidth, computed / peak)
            print(f"{case.name:38}{seconds * 1e6:13.0f}{read:7.1f}{computed:8.0f}{share:10.0%}")


if __name__ == "__main__":
    main()
