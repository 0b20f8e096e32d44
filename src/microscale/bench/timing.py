"""Timing contenders against each other, and measuring their error."""

import functools
import math
import random
import statistics
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

# Several times the last-level cache that a few cores can reach.
PAST_CACHE_BYTES = 256 << 20


class Job(NamedTuple):
    """`run` does the thing being timed `repeats` times."""

    run: Callable[[], object]
    repeats: int = 1


@functools.cache
def _ballast() -> Tensor:
    return torch.ones(PAST_CACHE_BYTES // 4)


def race(jobs: Sequence[Job], seconds: float, most_turns: float = math.inf) -> list[float]:
    """Each job's median time for one repeat, starting from a cold cache.

    The jobs take turns in a shuffled order, so that a machine whose speed drifts treats them
    alike. They get as many turns as fit in `seconds`, and at least five.
    """
    times: list[list[float]] = [[] for _ in jobs]
    for job in jobs:
        job.run()
    pairs, shuffler = list(zip(jobs, times, strict=True)), random.Random(0)
    deadline = time.perf_counter() + seconds
    while len(times[0]) < 5 or (time.perf_counter() < deadline and len(times[0]) < most_turns):
        for job, samples in shuffler.sample(pairs, len(pairs)):
            _ballast().amax()
            start = time.perf_counter()
            job.run()
            samples.append((time.perf_counter() - start) / job.repeats)
    return [statistics.median(samples) for samples in times]


def read_job() -> tuple[Job, int]:
    """The memory ceiling, and its bytes: a plain read of a tensor that is not in cache."""
    x = torch.ones(PAST_CACHE_BYTES // 4)
    return Job(x.amax), x.nbytes


def copies_for(nbytes: int, rows: int) -> int:
    """How many copies of some weights one turn should go through to last some milliseconds."""
    return max(PAST_CACHE_BYTES // (nbytes * math.ceil(rows / 4)), 1)


def sqnr(exact: Tensor, approximate: Tensor) -> float:
    """The signal to quantization noise ratio, in dB."""
    exact = exact.double()
    noise = (exact - approximate.double()).norm().item()
    return 20 * math.log10(exact.norm().item() / noise) if noise else math.inf


def normal(*shape: int, seed: int = 0) -> Tensor:
    """Standard-normal bfloat16, on which the published errors were measured."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).bfloat16()
