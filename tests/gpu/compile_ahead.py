"""Compiles the kernels that some calls would launch on one GPU, and prints facts about the code.

This is a separate script, because Triton cannot compile in a process that uses its interpreter.
"""

import contextlib
import json
import re
import sys
from unittest import mock

import sass
import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

import microscale as mx
from microscale.backends import triton as backend
from microscale.backends.interface import Experts, Groups
from microscale.backends.triton import runtime
from microscale.backends.triton.matmul import matmul_with_dot_scaled
from microscale.formats import FORMATS
from microscale.numerics.gates import Gate

TARGET = runtime.interpreted_target = runtime.GpuTarget(sys.argv[1])
launch, launched = runtime.launch, []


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


class CompileOnly:
    """Takes a kernel's place in `runtime.launch`, so that it gets a real launch's arguments."""

    def __init__(self, kernel):
        self.kernel = kernel

    def __getitem__(self, grid):
        def run(*arguments, **options):
            self.compiled = self.kernel.run(*arguments, grid=grid, warmup=True, **options)
            return self.compiled

        return run


def compile_launch(kernel, grid, *arguments, **options):
    with mock.patch("torch.cuda.device", contextlib.nullcontext):
        launch(stand_in := CompileOnly(kernel), grid, *arguments, **options)
    compiled = stand_in.compiled
    assembly = compiled.asm["ptx" if TARGET.capability else "amdgcn"]
    facts = {
        "instructions": sorted(
            set(re.findall(r"(?:wgmma\.mma_|tcgen05\.mma|mma\.sync|v_mfma)\S+", assembly))
        ),
        "flushes": bool(re.search(r"\b(?:mul|div|add|sub|fma)\.\S*(?:ftz|approx|full)", assembly)),
        "in_flight": bool(re.search(r"wgmma\.wait_group\S* [1-9]", assembly)),
        "fits": compiled.metadata.shared <= TARGET.shared_bytes,
        "packs": sass.packs_of_bytes(assembly),
        "hash": compiled.hash,
    }
    if TARGET.capability >= 90:
        facts |= sass.resources(compiled)
        facts["starts_early"] = compiled.metadata.launch_pdl
        facts["races"] = facts["starts_early"] and not sass.waits_first(compiled)
        facts["loops"] = sass.main_loops(compiled) if facts["instructions"] else []
    launched.append(facts)


def weights(format, *shape, prepared=True):
    """A format may have a scale rule after a colon."""
    with mx.use_backend("reference"):
        matrix = mx.quantize(torch.ones(shape[-2:]), *format.split(":"))
    parts = (
        part.expand(*shape[:-2], -1, -1).contiguous() for part in (matrix.codes, matrix.scales)
    )
    w = mx.QuantizedTensor(matrix.format, *parts, shape, matrix.global_scale)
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


def codec(format, rule, k=1000, dtype="bfloat16", matrix_rows=256):
    x = torch.zeros(256 // matrix_rows, matrix_rows, k, dtype=getattr(torch, dtype))
    backend.dequantize(backend.quantize(x, FORMATS[format], rule), x.dtype)


@triton.jit
def paired_sum_kernel(x):
    """Only the low half of the sum is used."""
    SUM: tl.constexpr = "{.reg .b32 c; add.s16x2 c, $1, $2; mov.b32 {$0, _}, c;}"
    operands = tl.load(x), tl.full([], 0x6000C, tl.int32)
    total = tl.inline_asm_elementwise(SUM, "=h,r,r", operands, tl.uint16, True, 1)
    tl.store(x.to(tl.pointer_type(tl.uint16)), total >> 3)


def paired_sum():
    runtime.launch(paired_sum_kernel, (1,), torch.zeros(1, dtype=torch.int32))


def moe(format, tokens, gate, hidden=2048):
    """Sixteen experts, of which a token takes eight. Few tokens split K, and unfuse the gate."""
    gate_up, down = weights(format, 16, 768, hidden), weights(format, 16, hidden, 384)
    x, ids = torch.zeros(tokens, hidden).bfloat16(), torch.zeros(tokens, 8).long()
    experts = Experts(gate_up, down, torch.zeros(16, 768), None, Gate(gate))
    backend.moe(x, experts, ids, x[:, :8], None, torch.empty_like(x))


def baseline(rows):
    x, w = mx.quantize(torch.ones(rows, 2048), "mxfp8"), mx.quantize(torch.ones(256, 2048), "mxfp4")
    matmul_with_dot_scaled(x, w, torch.empty(rows, 256, dtype=torch.bfloat16))


def main(calls, compile_launch, launched):
    """Runs the `calls` that the command line names, and prints what each adds to `launched`."""
    triton.runtime.driver.set_active(AbsentGpu())
    # With this hook set, as vLLM sets it, Triton writes every constant as JSON.
    triton.knobs.runtime.jit_post_compile_hook = lambda **details: None
    runtime.launch, results = compile_launch, []
    for name, *arguments in json.loads(sys.argv[2]):
        launched.clear()
        calls[name](*arguments)
        results.append(list(launched.values() if isinstance(launched, dict) else launched))
    print(json.dumps(results))


if __name__ == "__main__":
    main(globals(), compile_launch, launched)
