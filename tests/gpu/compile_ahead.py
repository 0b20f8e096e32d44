"""Compiles, for one GPU, the kernels that some calls would launch, and prints what came out.

A script of its own, because Triton cannot compile in a process where it interprets.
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
from triton.compiler import ASTSource

import microscale as mx
from microscale.backends import triton as backend
from microscale.backends.interface import Experts, Gate, Groups
from microscale.backends.triton import products, runtime
from microscale.formats import FORMATS

POINTERS = {
    torch.uint8: "*u8",
    torch.int32: "*i32",
    torch.int64: "*i64",
    torch.float16: "*fp16",
    torch.bfloat16: "*bf16",
    torch.float32: "*fp32",
}
TARGET = runtime.interpreted_target = runtime.Target(sys.argv[1])
launched = []


def compile_launch(kernel, grid, *arguments, **options):
    """Specializes arguments as a real launch does."""
    values = dict(zip(kernel.arg_names, arguments, strict=False))
    values |= {name: options.pop(name) for name in kernel.arg_names if name in options}
    signature, constants, attributes = {}, {}, {}
    for index, parameter in enumerate(kernel.params):
        name, value = parameter.name, values[parameter.name]
        special = type(value) is int and not parameter.do_not_specialize
        if parameter.is_constexpr or value is None or (special and value == 1):
            signature[name], constants[name] = "constexpr", value
            continue
        signature[name] = POINTERS[value.dtype] if torch.is_tensor(value) else "i32"
        if torch.is_tensor(value) or (special and value % 16 == 0):
            attributes[index,] = [["tt.divisibility", 16]]
    gpu = (
        GPUTarget("cuda", TARGET.capability, 32)
        if TARGET.capability
        else GPUTarget("hip", TARGET.name, 64)
    )
    compiled = triton.compile(ASTSource(kernel, signature, constants, attributes), gpu, options)
    assembly = compiled.asm["ptx" if TARGET.capability else "amdgcn"]
    launched.append(
        {
            "instructions": sorted(
                set(re.findall(r"(?:wgmma\.mma_|tcgen05\.mma|mma\.sync|v_mfma)\S+", assembly))
            ),
            "flushes": bool(
                re.search(r"\b(?:mul|div|add|sub|fma)\.\S*(?:ftz|approx|full)", assembly)
            ),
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


def weights(format, *shape):
    return backend.prepare(
        mx.quantize(torch.ones(shape), format, "rceil" if format == "fp4_g32" else None)
    )


def product(x_kind, format, rows, mode="dense", k=2048):
    stack = () if mode == "dense" else (8,)
    x = torch.zeros(rows, k)
    x = mx.quantize(x, x_kind) if x_kind.startswith(("mx", "fp")) else x.to(getattr(torch, x_kind))
    bounds, out = torch.zeros(8, dtype=torch.int64), torch.empty(rows, 256, dtype=torch.bfloat16)
    groups = {
        "dense": Groups(),
        "contiguous": Groups(ends=bounds),
        "masked": Groups(counts=bounds),
    }[mode]
    backend.multiply(x, weights(format, *stack, 256, k), groups, None, None, out)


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
    products.multiply_with_dot_scaled(x, w, torch.empty(rows, 256, dtype=torch.bfloat16))


if __name__ == "__main__":
    runtime.launch, results = compile_launch, []
    for name, *arguments in json.loads(sys.argv[2]):
        launched.clear()
        globals()[name](*arguments)
        results.append(list(launched))
    print(json.dumps(results))
