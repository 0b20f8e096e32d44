"""Measures time, memory and error."""

import functools
import math
import random
import re
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from ..memory import release_memory

# Reading this much evicts the last-level cache of a few cores several times over.
PAST_CACHE_BYTES = 256 << 20
_PROCESS = Path("/proc/self")


class Job(NamedTuple):
    """A function to time. One call of `run` does `repeats` units of work."""

    run: Callable[[], object]
    repeats: int = 1


@functools.cache
def _eviction_buffer() -> Tensor:
    return torch.ones(PAST_CACHE_BYTES // 4)


def time_jobs(
    jobs: Sequence[Job], seconds: float, max_rounds: float = math.inf, patience: float | None = None
) -> list[float]:
    """Returns each job's median seconds per repeat, starting from a cold cache.

    Each round runs all jobs in a shuffled order, so that drift in the machine's speed affects them
    equally. There are as many rounds as fit in `seconds`, and at least five. `patience` is
    for slow jobs that the caller has warmed up: no round starts after that many seconds.
    """
    times: list[list[float]] = [[] for _ in jobs]
    for job in jobs if patience is None else ():
        job.run()
    pairs, shuffler = list(zip(jobs, times, strict=True)), random.Random(0)
    deadline, limit = (time.perf_counter() + wait for wait in (seconds, patience or math.inf))
    while len(times[0]) < 5 or (time.perf_counter() < deadline and len(times[0]) < max_rounds):
        for job, samples in shuffler.sample(pairs, len(pairs)):
            _eviction_buffer().amax()
            start = time.perf_counter()
            job.run()
            samples.append((time.perf_counter() - start) / job.repeats)
        if time.perf_counter() > limit:
            break
    return [statistics.median(samples) for samples in times]


def read_job() -> tuple[Job, int]:
    """Returns a job that measures memory bandwidth with a plain read, and the bytes it reads."""
    x = torch.ones(PAST_CACHE_BYTES // 4)
    return Job(x.amax), x.nbytes


def copies_for(nbytes: int, rows: int) -> int:
    """Returns how many copies of the weights a job must multiply by to last a few milliseconds."""
    return max(PAST_CACHE_BYTES // (nbytes * math.ceil(rows / 4)), 1)


def growth_in_megabytes(action: Callable[[], object], at_peak: bool = False) -> float | None:
    """Runs `action`, and returns the final or peak growth in resident memory; None if not Linux."""
    if not _PROCESS.exists():
        action()
        return None
    release_memory()
    if at_peak:
        (_PROCESS / "clear_refs").write_text("5")  # This resets the recorded peak.
    before = _megabytes("VmRSS")
    action()
    return _megabytes("VmHWM" if at_peak else "VmRSS") - before


def _megabytes(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", (_PROCESS / "status").read_text())[0]) * 1024e-6


def sqnr(exact: Tensor, approximate: Tensor) -> float:
    """Returns the signal to quantization noise ratio, in dB."""
    exact = exact.double()
    noise = (exact - approximate.double()).norm().item()
    return 20 * math.log10(exact.norm().item() / noise) if noise else math.inf


def normal(*shape: int, seed: int = 0) -> Tensor:
    """Returns seeded standard-normal bfloat16, the input that published error figures use."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).bfloat16()
