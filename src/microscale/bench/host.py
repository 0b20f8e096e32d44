"""Checks and times a machine's own CPU variants, and their scaling with threads."""

import itertools
import os
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from ..backends import CPU
from ..backends.cpu import native
from ..conformance import cases
from ..ops.codec import dequantize, prepare, quantize
from ..ops.matmul import linear
from .measure import Job, copies_for, normal, read_job, sqnr, time_jobs
from .report import Table

_ROWS, _ACTIVATIONS = (1, 256), ("mxint8", None)
_LEAST_DB = 35  # Rounding activations to mxint8 leaves about 41 dB.
# Many cores have a last-level cache to match, so the weights grow by one share for each of these.
_CORES_PER_SHARE = 8


def time_host(device: torch.device, quick: bool) -> Iterator[Table | str]:
    """`device` is unused: this is the CPU's part of `make gpu-check`."""
    cores, best = min(os.cpu_count() or 1, torch.get_num_threads()), native.current_isa()
    q = quantize(normal(*((32, 64) if quick else (4096, 7168))), "mxfp4")
    copies = 1 if quick else copies_for(q.nbytes, 1) * -(-cores // _CORES_PER_SHARE)
    weights, values = itertools.cycle([prepare(q) for _ in range(copies)]), dequantize(q)

    def add_rows(table: Table, **labels: object) -> None:
        def repeat(call: Callable[..., Tensor], count: int) -> None:
            for _ in range(count):
                call(next(weights))

        for rows, activations in itertools.product(_ROWS, _ACTIVATIONS):
            x, count = normal(rows, q.shape[1], seed=1), copies if rows == 1 else 1
            call = partial(linear, x, activation_format=activations)
            jobs = [Job(partial(repeat, call, count), count)]
            (seconds,) = time_jobs(jobs, 0, patience=1e-9 if quick else 1)
            table.add(
                **labels,
                activations=activations or "bf16",
                rows=rows,
                microseconds=1e6 * seconds,
                gb_per_s=q.nbytes / seconds / 1e9,
                gop_per_s=2 * rows * values.numel() / seconds / 1e9,
                sqnr_db=sqnr(x.float() @ values.T, call(next(weights))),
                least_db=_LEAST_DB,
            )

    shape = " x ".join(map(str, q.shape))
    table = Table(f"MXFP4 of {shape} on the CPU's {best} kernels, by threads")
    counts = sorted({cores, *(1 << power for power in range(cores.bit_length()))})
    read, nbytes = read_job()
    for threads in counts:
        torch.set_num_threads(threads)
        add_rows(table, threads=threads)
        speed = nbytes / time_jobs([read], 0, patience=1e-9 if quick else 1)[0] / 1e9
        table.notes.append(f"On {threads} threads, a plain read gives {speed:.1f} GB/s.")
    yield table

    table = Table(f"MXFP4 of {shape} on {cores} threads, by CPU variant")
    for isa in [best] if quick else native.core.available_isas()[:0:-1]:  # all but `scalar`
        native.select_isa(isa)
        add_rows(table, kernel=isa)
        for case in cases(CPU, thorough=False):
            yield from (f"{isa}, {case.operation}, {case.format}: {f}" for f in case.faults())
    yield table
