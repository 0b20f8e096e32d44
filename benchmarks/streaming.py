"""Times each way of prefetching at one row, to fill the table in csrc/core/streaming.cpp.

python benchmarks/streaming.py
"""

import itertools
import random
import statistics
import time

import torch

import microscale as mx
from microscale.backends.cpu.native import core
from microscale.bench.measure import copies_for, normal

ROUNDS = 60
HINTS = ("non-temporal", "L2", "L1")
PAIRS = (("mxfp4", "mxint8"), ("mxfp4", None), ("mxfp6", "mxint8"), ("mxint8", "mxint8"))
CHOICES = list(itertools.product(range(len(HINTS)), (1, 2, 4, 8), (512, 1024, 2048)))


def speeds(format: str, activation_format: str | None) -> list[float]:
    """Returns each choice's speed over that of a plain read.

    A shared machine's speed drifts within seconds. So rounds are short, and each gives a ratio.
    """
    q, x = mx.quantize(normal(4096, 2880), format), normal(1, 2880)
    weights = itertools.cycle([mx.prepare(q) for _ in range(2 * copies_for(q.nbytes, 1))])
    floats = itertools.cycle(torch.ones(2 * copies_for(q.nbytes, 1), q.nbytes // 4))
    ratios: dict[tuple[int, int, int], list[float]] = {choice: [] for choice in CHOICES}
    for _ in range(ROUNDS):
        for choice in random.sample(CHOICES, len(CHOICES)):
            core.set_streaming(*choice)
            w, plain, start = next(weights), next(floats), time.perf_counter()
            plain.amax()
            middle = time.perf_counter()
            mx.linear(x, w, activation_format=activation_format)
            ratios[choice].append((middle - start) / (time.perf_counter() - middle))
    return [statistics.median(own) for own in ratios.values()]


if __name__ == "__main__":
    chosen = tuple(core.current_streaming())
    columns = [speeds(*pair) for pair in PAIRS]
    print(f"{'hint':13} streams  ahead", *(f"{w}/{x or 'exact':6}".rjust(14) for w, x in PAIRS))
    for (hint, streams, ahead), *row in zip(CHOICES, *columns, strict=True):
        mark = "in use" * ((hint, streams, ahead) == chosen)
        print(f"{HINTS[hint]:13} {streams:7} {ahead:6}", *(f"{s:14.2f}" for s in row), mark)
