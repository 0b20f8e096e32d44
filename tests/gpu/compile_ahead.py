"""Compiles the kernels that some calls would launch on one GPU, and prints facts about the code.

This is a separate script, because Triton cannot compile in a process that uses its interpreter.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import triton
from triton.backends.compiler import GPUTarget

import microscale as mx
from microscale.backends import triton as backend
from microscale.backends.interface import Experts, Groups
from microscale.backends.triton import runtime
from microscale.backends.triton.matmul import matmul_with_dot_scaled
from microscale.formats import FORMATS
from microscale.numerics.gates import Gate

TARGET = runtime.interpreted_target = runtime.GpuTarget(sys.argv[1])
launched = []


class AbsentGpu:
    """Enough of a driver for Triton to specialize and compile a call as a real launch would."""

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        if TARGET.capability:
            return GPUTarget("cuda", TARGET.capability, 32)
        return GPUTarget("hip", TARGET.name, 64)


def compile_launch(kernel, grid, *arguments, **options):
    compiled = kernel.run(*arguments, grid=grid, warmup=True, **options)
    assembly = compiled.asm["ptx" if TARGET.capability else "amdgcn"]
    launched.append(
        {
            "instructions": sorted(
                set(re.findall(r"(?:wgmma\.mma_|tcgen05\.mma|mma\.sync|v_mfma)\S+", assembly))
            ),
            "flushes": bool(
                re.search(r"\b(?:mul|div|add|sub|fma)\.\S*(?:ftz|approx|full)", assembly)
            ),
            "in_flight": bool(re.search(r"wgmma\.wait_group\S* [1-9]", assembly)),
            "fits": compiled.metadata.shared <= TARGET.shared_bytes,
            "spilled_bytes": stack_bytes(compiled.asm["cubin"]) if TARGET.capability else None,
        }
    )


def stack_bytes(cubin):
    tool = Path(triton.__file__).parent / "backends/nvidia/bin/cuobjdump"
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        usage = subprocess.check_output([tool, "-res-usage", file.name], text=True)
    return int(re.search(r"STACK:(\d+)", usage)[1])


def weights(format, *shape, prepared=True):
    w = mx.quantize(torch.ones(shape), format, "rceil" if format == "fp4_g32" else None)
    return backend.prepare(w) if prepared else w


def gemm(x_kind, format, rows, mode="dense", k=2048, prepared=True):
    stack = () if mode == "dense" else (8,)
    x = torch.zeros(rows, k)
    x = mx.quantize(x, x_kind) if x_kind.startswith(("mx", "fp")) else x.to(getattr(torch, x_kind))
    bounds, out = torch.zeros(8, dtype=torch.int64), torch.empty(rows, 256, dtype=torch.bfloat16)
    groups = {
        "dense": Groups(),
        "contiguous": Groups(ends=bounds),
        "masked": Groups(counts=bounds),
    }[mode]
    backend.matmul(x, weights(format, *stack, 256, k, prepared=prepared), groups, None, None, out)


def codec(format, rule):
    q = backend.quantize(torch.zeros(256, 1000, dtype=torch.bfloat16), FORMATS[format], rule)
    backend.dequantize(q, torch.bfloat16)


def moe(format):
    gate_up, down, x = (
        weights(format, 4, 256, 256),
        weights(format, 4, 256, 128),
        torch.zeros(3, 256).bfloat16(),
    )
    experts = Experts(gate_up, down, torch.zeros(4, 256), None, Gate("silu"))
    backend.moe(x, experts, torch.zeros(3, 2).long(), x[:, :2], None, torch.empty_like(x))


def baseline(rows):
    x, w = mx.quantize(torch.ones(rows, 2048), "mxfp8"), mx.quantize(torch.ones(256, 2048), "mxfp4")
    matmul_with_dot_scaled(x, w, torch.empty(rows, 256, dtype=torch.bfloat16))


if __name__ == "__main__":
    triton.runtime.driver.set_active(AbsentGpu())
    runtime.launch, results = compile_launch, []
    for name, *arguments in json.loads(sys.argv[2]):
        launched.clear()
        globals()[name](*arguments)
        results.append(list(launched))
    print(json.dumps(results))
