"""`microscale bench linear`: one matrix by few or many rows."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..ops.codec import prepare, quantize
from ..ops.matmul import linear
from . import ggml, torchao_peer
from .report import Table
from .timing import Job, copies_for, normal, race, sqnr

# Weights, activations (None: bfloat16 as they are) and the llama.cpp type to compare with.
_PAIRS = (
    ("mxfp4", "mxint8", "mxfp4"),
    ("mxfp4", None, "mxfp4"),
    ("mxfp4", "mxfp8", "mxfp4"),
    ("mxfp6", "mxint8", "q6_k"),
    ("mxint8", "mxint8", "q8_0"),
)
# Timed at the fewest and the most rows only.
_MORE_PAIRS = (
    ("mxfp4", "mxfp4", "mxfp4"),
    ("nvfp4", "nvfp4", "mxfp4"),
    ("fp4_g32", "fp8_g128", "mxfp4"),
    ("fp4_g128", "fp8_g128", "mxfp4"),
    ("mxfp6", None, "q6_k"),
    ("mxfp6_e3m2", None, "q6_k"),
    ("mxint8", None, "q8_0"),
    ("mxfp8", "mxfp8", "q8_0"),
    ("mxfp8_e5m2", None, "q8_0"),
    ("fp8_b128", "fp8_g128", "q8_0"),
)


class _Entry(NamedTuple):
    kernel: str
    weights: str
    activations: str
    nbytes: int
    job: Job
    result: Tensor
    peer: str | None = None


def _copies(make: Callable[[], Any], quick: bool) -> list[Any]:
    first = make()
    return [first, *(make() for _ in range(0 if quick else copies_for(first.nbytes, 1) - 1))]


def _over_copies(product: Callable[[Any], Tensor], copies: Sequence[Any], rows: int) -> Job:
    used = copies[: copies_for(copies[0].nbytes, rows)]
    return Job(lambda: [product(w) for w in used], len(used))


def run(quick: bool) -> Iterator[Table]:
    n, k = (256, 512) if quick else (4096, 7168)
    row_counts = (1, 4) if quick else (1, 4, 16, 64, 512)
    weights = normal(n, k)
    table = Table(f"linear: {n} x {k} weights, out of cache; activation rounding included")

    formats = {name for name, _, _ in _PAIRS + _MORE_PAIRS}
    packed = {name: _copies(partial(prepare, quantize(weights, name)), quick) for name in formats}
    dense = {"float32": _copies(weights.float, quick), "bf16": _copies(weights.clone, quick)}
    peers = {}
    if peer := ggml.installed():
        for kind in ("mxfp4", "q6_k", "q8_0"):
            blocks = peer.quantize(dense["float32"][0], kind)
            peers[kind] = ggml.Weights(
                peer, blocks, kind, k, 1 if quick else copies_for(blocks.nbytes, 1)
            )
    else:
        table.notes.append(ggml.MISSING)
    if not torchao_peer.installed():
        table.notes.append(torchao_peer.MISSING)

    for rows in row_counts:
        x = normal(rows, k, seed=1)
        entries = []
        pairs = _PAIRS + (_MORE_PAIRS if rows in (row_counts[0], row_counts[-1]) else ())
        for name, activations, kind in pairs:
            product = partial(linear, x, activation_format=activations, out_dtype=torch.float32)
            w, job = packed[name][0], _over_copies(product, packed[name], rows)
            label = activations or "bf16"
            entries.append(_Entry("microscale", name, label, w.nbytes, job, product(w), kind))
        for kind, loaded in peers.items():
            count = min(copies_for(loaded.nbytes, rows), len(loaded.copies))
            graph = ggml.Product(x, loaded, count)
            job = Job(graph.run, count)
            entries.append(_Entry("llama.cpp", kind, "int8", loaded.nbytes, job, graph.result()))
        # Without bfloat16 instructions, PyTorch would take most of the run over many such rows.
        for name in ("float32", "bf16") if rows <= 16 else ("float32",):
            product = partial(torch.nn.functional.linear, x.to(dense[name][0].dtype))
            w, job = dense[name][0], _over_copies(product, dense[name], rows)
            entries.append(_Entry("PyTorch", name, name, w.nbytes, job, product(w)))
        times = race([entry.job for entry in entries], 0 if quick else 6)
        if rows == 1 and torchao_peer.installed():  # apart, or it would use up the others' turns
            entries.append(_torchao_entry(x, weights))
            times += race([entries[-1].job], 0)
        _add_rows(table, entries, times, x.float() @ dense["float32"][0].T, k)
    table.notes.append(
        "llama.cpp ratios: 4-bit weights to its repacked MXFP4, 6-bit to Q6_K, 8-bit to Q8_0."
    )
    yield table


def _torchao_entry(x: Tensor, weights: Tensor) -> _Entry:
    w = torchao_peer.quantize(weights, "mxfp4")

    def product() -> Tensor:  # on a CPU, torchao expands the weights for each product
        return torch.nn.functional.linear(x, w.dequantize(x.dtype))

    return _Entry(
        "torchao", "mxfp4", "bf16", w.qdata.nbytes + w.scale.nbytes, Job(product), product()
    )


def _add_rows(
    table: Table, entries: list[_Entry], times: list[float], exact: Tensor, k: int
) -> None:
    rows, n = exact.shape
    of = {(entry.kernel, entry.weights): time for entry, time in zip(entries, times, strict=True)}
    for entry, seconds in zip(entries, times, strict=True):
        peer = of.get(("llama.cpp", entry.peer or ""))
        table.add(
            kernel=entry.kernel,
            weights=entry.weights,
            activations=entry.activations,
            rows=rows,
            microseconds=seconds * 1e6,
            gb_per_s=entry.nbytes / seconds / 1e9,
            gop_per_s=2 * rows * n * k / seconds / 1e9,
            sqnr_db=sqnr(exact, entry.result),
            over_llama_cpp=peer and peer / seconds,
            over_float32=of["PyTorch", "float32"] / seconds,
        )


def run_published(quick: bool) -> Iterator[Table]:
    """The dense sweep that MSLK publishes for its MXFP8 by MXFP4 kernel."""
    size = 512 if quick else 8192
    weights = normal(size, size)
    wide = weights.float()
    pairs = (("mxfp4", "mxfp8"), ("mxfp8", "mxfp8"), ("nvfp4", "nvfp4"), ("mxfp4", "mxfp4"))
    packed = {name: prepare(quantize(weights, name)) for name, _ in pairs}
    table = Table(
        f"linear at N = K = {size}; activations are quantized beforehand, and timed apart"
    )

    for rows in (1, 16) if quick else (1, 16, 64, 128, 256, 512, 1024):
        x = normal(rows, size, seed=1)
        jobs = [Job(partial(torch.nn.functional.linear, x.float(), wide))]
        for name, activations in pairs:
            product = partial(linear, quantize(x, activations), packed[name])
            jobs += [Job(product), Job(partial(quantize, x, activations))]
        baseline, *times = race(jobs, 0 if quick else 1)
        exact = x.float() @ wide.T
        for index, (name, activations) in enumerate(pairs):
            seconds, operations = times[2 * index], 2 * rows * size * size
            result = linear(quantize(x, activations), packed[name])
            table.add(
                weights=name,
                activations=activations,
                rows=rows,
                microseconds=seconds * 1e6,
                gb_per_s=packed[name].nbytes / seconds / 1e9,
                gop_per_s=operations / seconds / 1e9,
                tflops=operations / seconds / 1e12,
                quantize_microseconds=times[2 * index + 1] * 1e6,
                sqnr_db=sqnr(exact, result),
                over_float32=baseline / seconds,
            )
    yield table
