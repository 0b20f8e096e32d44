"""Time and peak memory of each main job at its usual size, and with one axis ten times as long.

python benchmarks/scaling.py
"""

import functools
import os
import subprocess
import sys
from collections.abc import Callable

import torch

import microscale as mx
from microscale.bench.measure import Job, growth_in_megabytes, normal, time_jobs

Work = Callable[[], object]


def weights(*shape: int) -> mx.QuantizedTensor:
    return mx.prepare(mx.quantize(normal(*shape), "mxfp4"))


def quantize(rows: int) -> Work:
    return functools.partial(mx.quantize, normal(rows, 4096), "mxfp4")


def linear(rows: int, outputs: int, inputs: int) -> Work:
    x, w = normal(rows, inputs), weights(outputs, inputs)
    return functools.partial(mx.linear, x, w, activation_format="mxint8")


def moe(tokens: int, experts: int) -> Work:
    routing_weights, ids = torch.rand(tokens, experts).topk(8)
    stacks = weights(experts, 1024, 1024), weights(experts, 1024, 512)
    x = normal(tokens, 1024)
    return functools.partial(mx.moe, x, *stacks, ids, routing_weights, activation_format="mxint8")


def generate(prompts: int, new_tokens: int) -> Work:
    model = mx.load("HuggingFaceTB/SmolLM2-135M-Instruct", "mxint8_moe", activation_format="mxint8")
    batch = torch.randint(10, 1000, (prompts, 16)).tolist()
    return functools.partial(mx.generate, model, batch, new_tokens, stop_token_ids=[])


JOBS: dict[str, Callable[[int], Work]] = {
    "quantize, rows from 8192": lambda n: quantize(8192 * n),
    "linear, rows from 512": lambda n: linear(512 * n, 4096, 4096),
    "linear, outputs from 4096": lambda n: linear(512, 4096 * n, 4096),
    "linear, inputs from 4096": lambda n: linear(512, 4096, 4096 * n),
    "moe, tokens from 512": lambda n: moe(512 * n, 32),
    "moe, tokens and experts from 512 and 32": lambda n: moe(512 * n, 32 * n),
    "generate, prompts from 16": lambda n: generate(16 * n, 8),
    "generate, new tokens from 32": lambda n: generate(1, 32 * n),
}


def measure(name: str, factor: int) -> tuple[float, float]:
    """Runs a job in a new process whose malloc unmaps freed blocks, so reuse cannot hide growth."""
    environment = os.environ | {"MALLOC_MMAP_THRESHOLD_": "1048576"}
    printed = subprocess.check_output(
        [sys.executable, __file__, name, str(factor)], env=environment
    )
    seconds, megabytes = map(float, printed.split())
    return seconds, megabytes


if __name__ == "__main__" and len(sys.argv) > 1:
    work = JOBS[sys.argv[1]](int(sys.argv[2]))
    grown = growth_in_megabytes(work, at_peak=True)
    print(time_jobs([Job(work)], 0)[0], grown)
elif __name__ == "__main__":
    for name in JOBS:
        (time, memory), (long_time, long_memory) = measure(name, 1), measure(name, 10)
        print(f"{name}: {long_time / time:.1f}× the time; {memory:.0f} MB, then {long_memory:.0f}")
