"""One row on one thread with weights in L2, where decoding them is the limit; and a tiny call.

MICROSCALE_ISA=avx2 GGML_LIB_DIR=FOLDER python benchmarks/in_cache.py OUTPUTS

FOLDER holds a build of llama.cpp for the same instructions. The weights are OUTPUTS × 2048, and 384
suits each megabyte of L2. Rounds are short, and each gives a ratio.
"""

import functools
import statistics
import sys
import timeit
from collections.abc import Callable

import torch

import microscale as mx
from microscale.bench.measure import normal
from microscale.bench.peers import GgmlMatmul, GgmlWeights, find_ggml
from microscale.bench.report import Table


def compare(title: str, ours: Callable[[], object], theirs: Callable[[], object]) -> None:
    rounds = [[timeit.timeit(job, number=20) / 20 for job in (ours, theirs)] for _ in range(300)]
    times = [statistics.median(own) * 1e6 for own in zip(*rounds, strict=True)]
    speed = statistics.median(other / own for own, other in rounds)
    print(f"{title}: {times[0]:.1f} µs against {times[1]:.1f}, or {speed:.2f} of its speed")


if __name__ == "__main__":
    torch.set_num_threads(1)
    outputs = int(sys.argv[1])
    if ggml := find_ggml(Table("")):
        weights, x = normal(outputs, 2048).float(), normal(1, 2048).float()
        for format, kind in (("mxfp4", "mxfp4"), ("mxfp6", "q6_k")):
            w = mx.prepare(mx.quantize(weights, format))
            peer = GgmlMatmul(x, GgmlWeights(ggml, ggml.quantize(weights, kind), kind, 2048))
            ours = functools.partial(mx.linear, x, w, activation_format="mxint8")
            compare(f"{format} and llama.cpp's {kind}", ours, peer.run)
    for dtype in (torch.float32, torch.bfloat16):
        weights, x = normal(16, 64).to(dtype), normal(1, 64).to(dtype)
        ours = functools.partial(mx.linear, x, mx.prepare(mx.quantize(weights, "mxfp4")))
        theirs = functools.partial(torch.nn.functional.linear, x, weights)
        compare(f"16 × 64 and PyTorch's linear in {dtype}", ours, theirs)
