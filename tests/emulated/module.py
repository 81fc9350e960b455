"""Stands in for a level's module, and runs its kernels in a process that emulates another CPU."""

import os
import struct
import subprocess
from functools import partial
from types import SimpleNamespace

import torch

TYPES = ["Output", "Tensor", "int", "float", "bool"]
# For each level, the oldest CPU that should run it.
ARM_CPUS = {"neon": "cortex-a53", "neon_dotprod": "neoverse-n1", "neon_i8mm": "max"}


def emulated_module(program):
    """`program` is from `make emulated-kernels`, and is named after its level."""
    qemu = ["qemu-aarch64", "-cpu", ARM_CPUS[program.name]] if program.name in ARM_CPUS else []
    environment = os.environ | {"OMP_WAIT_POLICY": "passive"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    process = subprocess.Popen([*qemu, program], env=environment, **pipes)
    module = SimpleNamespace(signatures={})
    for number, line in enumerate(iter(process.stdout.readline, b"\n")):
        name, kind, *codes = line.decode().split()
        types = [TYPES[int(code)] for code in codes]
        setattr(module, name, partial(call, process, number, types))
        if kind == "kernel":
            module.signatures[name] = types
    return module


def call(process, number, types, *args):
    storages, written, described = {}, set(), b""
    for kind, arg in zip(types, args, strict=True):
        if kind in ("Output", "Tensor"):
            storage = arg.untyped_storage()
            storages[storage.data_ptr()] = torch.empty(0, dtype=torch.uint8).set_(storage).numpy()
            written |= {storage.data_ptr()} if kind == "Output" else set()
            described += describe(arg, [*storages].index(storage.data_ptr()))
        else:
            described += struct.pack("d" if kind == "float" else "q", arg)
    process.stdin.write(integers(number, torch.get_num_threads(), len(storages)))
    for address, data in storages.items():
        process.stdin.write(integers(len(data), address in written) + data.tobytes())
    process.stdin.write(described)
    process.stdin.flush()
    result = process.stdout.readline().decode()
    assert result, f"the kernel ended its process with code {process.wait()}"
    for address, data in storages.items():
        if address in written:
            process.stdout.readinto(data)
    if result.startswith("error"):
        raise ValueError(result)
    return int(result)


def describe(tensor, storage):
    dtype, size = tensor.dtype, tensor.element_size()
    code = 4 if dtype == torch.bfloat16 else 2 if dtype.is_floating_point else 1 - dtype.is_signed
    place = storage, tensor.storage_offset() * size
    return integers(*place, code, 8 * size, tensor.ndim, *tensor.shape, *tensor.stride())


def integers(*values):
    return struct.pack(f"{len(values)}q", *values)
