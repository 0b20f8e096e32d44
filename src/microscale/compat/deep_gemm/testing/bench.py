"""Times a call by the wall clock, since no kernel here has a name that DeepGEMM would look for."""

import time
from collections.abc import Callable

import torch


def bench(
    fn: Callable[[], object],
    num_warmups: int = 5,
    num_tests: int = 10,
    high_precision: bool = False,
) -> float:
    """Returns the mean seconds of a call. Caches are not flushed between calls."""
    _run(fn, num_warmups)
    return _run(fn, num_tests) / num_tests


def bench_kineto(
    fn: Callable[[], object],
    kernel_names: str | tuple[str, ...],
    num_tests: int = 30,
    suppress_kineto_output: bool = False,
    trace_path: str | None = None,
    flush_l2: bool = True,
    with_multiple_kernels: bool = False,
    barrier: Callable[[], object] | None = None,
) -> float | tuple[float, ...]:
    """Returns the mean seconds of the whole call. Of several names, the first gets all of it."""
    if barrier is not None:
        barrier()
    seconds = bench(fn, 1, num_tests)
    return seconds if isinstance(kernel_names, str) else (seconds, *(0.0 for _ in kernel_names[1:]))


def _run(fn: Callable[[], object], times: int) -> float:
    start = time.perf_counter()
    for _ in range(times):
        fn()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start
