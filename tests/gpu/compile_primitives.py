"""Compiles the engine's primitives for one GPU, and prints facts about each case's kernels.

Like compile_ahead.py, it is a script whose arguments are a target and a JSON list of calls.
"""

import re

import sass
import torch
from compile_ahead import TARGET, main

from microscale.backends import primitives as p
from microscale.backends.triton import program, runtime
from microscale.numerics.gates import Gate

kernels = {}


def compile_launch(kernel, grid, *arguments, **options):
    compiled = kernel.run(*arguments, grid=grid, warmup=True, **runtime.launch_options(options))
    runtime.refuse_miscompiled(compiled)
    if compiled.hash in kernels:
        return
    assembly = compiled.asm["ptx" if TARGET.capability else "amdgcn"]
    dots = re.findall(r"(?:wgmma\.mma_|tcgen05\.mma|mma\.sync|v_mfma)\S+", assembly)
    kernels[compiled.hash] = {
        "name": compiled.name,
        "dots": sorted(set(dots)),
        "spilled_bytes": sass.resources(compiled)["spilled_bytes"] if TARGET.capability else 0,
        "fits": compiled.metadata.shared <= TARGET.shared_bytes,
        "prefetches": "cp.async" in assembly,
        "in_flight": bool(re.search(r"wgmma\.wait_group\S* [1-9]", assembly)),
    }


class Network:
    def __init__(self, *widths):
        self.inputs, self.instructions = [p.Value(*pair) for pair in enumerate(widths)], []

    def __call__(self, width, operation):
        assert program.supports(operation), operation
        value = p.Value(len(self.inputs) + len(self.instructions), width)
        self.instructions.append((value, operation))
        return value

    def run(self, steps, *outputs):
        """Each step is (sequences, rows of each, table columns, pages in the pool)."""
        segment = program.compile(self.instructions, self.inputs, outputs)
        stateful = [op for _, op in self.instructions if isinstance(op, p.Stateful)]
        for count, length, columns, pages in steps:
            rows, entries = count * length, map(program.pool_entry, stateful)
            pools = [torch.empty(pages, *shape, dtype=dtype) for shape, dtype in entries]
            runs = [(first, length, 0) for first in range(0, rows, length)]
            table = torch.zeros(count, columns, dtype=torch.int64)
            step = p.Step(*torch.zeros(3, rows, dtype=torch.int64), [table], pools, runs)
            segment(step, [torch.empty(rows, value.width) for value in self.inputs])


DECODE = [(1, 1, 1, 1), (3, 1, 17, 5), (16, 1, 64, 16), (256, 1, 4096, 33)]
PREFILL = [(1, 2, 1, 1), (3, 7, 64, 16), (1, 512, 33, 7)]


def attention(heads, kv_heads, head_dim, value_dim, dtype="bfloat16", kind="plain"):
    dtype, is_latent = getattr(torch, dtype), kind == "latent"
    add = Network(heads * head_dim, kv_heads * head_dim, kv_heads * value_dim, min(head_dim, 128))
    q, k, v, cos_sin = add.inputs
    if not is_latent:
        weight = torch.ones(head_dim, dtype=dtype)
        q, k = (add(x.width, p.RmsNorm(x, weight, head_dim, 1e-6)) for x in (q, k))
        q, k = (add(x.width, p.Rope(x, cos_sin, head_dim)) for x in (q, k))
    options = {"window": 128, "sinks": torch.ones(heads, dtype=dtype)} if kind == "window" else {}
    sizes = kv_heads, head_dim, value_dim, 0.1, dtype
    op = p.Attention(q, k, None if is_latent else v, 0, 0, *sizes, is_latent=is_latent, **options)
    add.run(DECODE + PREFILL, add(heads * value_dim, op))


def router(hidden, experts, groups):
    add = Network(hidden, hidden)
    x = add(hidden, p.Add(*add.inputs))
    normed = add(hidden, p.RmsNorm(x, torch.ones(hidden).bfloat16(), hidden, 1e-6))
    logits = add(experts, p.Linear(normed, torch.empty(experts, hidden).bfloat16()))
    options = ("sigmoid", True, torch.ones(experts), groups, groups // 2) if groups > 1 else ()
    routing = add(16, p.Route(logits, 8, *options))
    weight = torch.empty(8, hidden).bfloat16()  # Its reader makes the norm round its result too.
    add.run(DECODE, x, routing, add(8, p.Linear(normed, weight, input_dtype=torch.bfloat16)))


def absorbed(dtype):
    add, weight = Network(16 * 192, 64), torch.empty(16, 512, 128, dtype=getattr(torch, dtype))
    q, cos_sin = add.inputs
    latent = add(16 * 512, p.Linear(add(16 * 128, p.Columns(q, 0, 128, 16)), weight))
    rotated = add(16 * 64, p.Rope(add(16 * 64, p.Columns(q, 128, 64, 16)), cos_sin, 64, 0, True))
    add.run(DECODE, add(16 * 576, p.Join(latent, rotated, 16)))


def elementwise():
    add = Network(2880, 2880, 1)
    x, y, logit = add.inputs
    x = add(2880, p.Activate(x, y, Gate("gelu_tanh")))
    x = add(2880, p.Scale(add(2880, p.SigmoidGate(x, logit)), 2.0, torch.ones(2880).half()))
    add.run(DECODE, add(2880, p.Clamp(x, 30.0, True)))


if __name__ == "__main__":
    main(globals(), compile_launch, kernels)
