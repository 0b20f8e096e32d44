"""`microscale bench grouped`: a stack of matrices, each by a few rows."""

from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from ..compat.deep_gemm import calc_diff
from ..ops.codec import prepare, quantize
from ..ops.matmul import grouped_linear, masked_linear
from ..tensor import QuantizedTensor
from . import ggml
from .report import Table
from .timing import Job, normal, race, read_job, sqnr

# DeepGEMM's recipes: with groups of 32, its scales are powers of two.
FP8 = "fp8_b128"
RULES = {FP8: None, "fp4_g32": "rceil", "fp4_g128": None}
CAPACITY = 128

PUBLISHED_SHAPES = ((4096, 7168), (7168, 2048), (4096, 4096))
PUBLISHED_GROUPS = (8, 16, 32)
PUBLISHED_ROWS = (1, 4, 8, 16, 32, 64)


def repeated(q: QuantizedTensor, count: int) -> QuantizedTensor:
    """A prepared stack of copies of one matrix: as slow to read as any, and quicker to make."""
    codes, scales = (part.expand(count, -1, -1) for part in (q.codes, q.scales))
    return prepare(QuantizedTensor(q.format, codes, scales, (count, *q.shape), q.global_scale))


def run(quick: bool) -> Iterator[Table]:
    n, k = (256, 512) if quick else (4096, 7168)
    row_counts = (1, 4) if quick else (1, 4, 16, 64)
    seconds = 0 if quick else 3
    yield _against_llama_cpp(normal(n, k), 8, row_counts, 2 * seconds)
    table = _fp8_table()
    _against_fp8(table, normal(n, k), 8, row_counts, seconds)
    yield table


def run_published(quick: bool) -> Iterator[Table]:
    """The sweep that was published for DeepGEMM's FP8 by FP4 kernel on Hopper."""
    table = _fp8_table()
    for n, k in ((256, 512),) if quick else PUBLISHED_SHAPES:
        for groups in PUBLISHED_GROUPS:
            _against_fp8(table, normal(n, k), groups, (1,) if quick else PUBLISHED_ROWS, 0)
    yield table


def _offsets(groups: int, rows: int) -> Tensor:
    return torch.arange(1, groups + 1) * rows


def _against_llama_cpp(
    matrix: Tensor, groups: int, row_counts: Sequence[int], seconds: float
) -> Table:
    (n, k), wide = matrix.shape, matrix.float()
    table = Table(f"grouped_linear: {groups} experts of {n} x {k} in MXFP4; rows are per expert")
    w, loaded = repeated(quantize(matrix, "mxfp4"), groups), None
    if peer := ggml.installed():
        loaded = ggml.Weights(peer, peer.quantize(wide, "mxfp4").expand(groups, -1, -1), "mxfp4", k)
    else:
        table.notes.append(ggml.MISSING)

    for rows in row_counts:
        x = normal(groups * rows, k, seed=1)
        product = partial(grouped_linear, x, w, _offsets(groups, rows), activation_format="mxint8")
        entries = [("microscale", "mxint8", Job(product), product())]
        if loaded:
            ids = torch.arange(groups).repeat_interleave(rows)[:, None]
            graph = ggml.Product(x, loaded, expert_ids=ids)
            entries.append(("llama.cpp", "int8", Job(graph.run), graph.result()))
        times = race([job for _, _, job, _ in entries], seconds)
        for (kernel, activations, _, result), time in zip(entries, times, strict=True):
            table.add(
                kernel=kernel,
                weights="mxfp4",
                activations=activations,
                rows=rows,
                microseconds=time * 1e6,
                gb_per_s=w.nbytes / time / 1e9,
                gop_per_s=2 * len(x) * n * k / time / 1e9,
                sqnr_db=sqnr(x.float() @ wide.T, result),
                over_llama_cpp=times[1] / time if loaded else None,
            )
    return table


class Sweep:
    """The first `rows` of each group of `padded`, by a stack of copies of `matrix`."""

    def __init__(self, matrix: Tensor, padded: Tensor, rows: int) -> None:
        groups, n = len(padded), len(matrix)
        self.x = x = padded[:, :rows].flatten(0, 1).contiguous()
        self.exact, self._rows, packed = x.float() @ matrix.float().T, rows, quantize(x, "fp8_g128")
        self.nbytes = packed.nbytes + 2 * self.exact.numel()  # of activations and results
        counts, out = torch.full((groups,), rows, device=x.device), x.new_zeros(groups, CAPACITY, n)
        self.offsets = counts.cumsum(0)
        self.products = {
            "contiguous": partial(
                grouped_linear, packed, offsets=self.offsets, out=x.new_empty(len(x), n)
            ),
            "masked": partial(masked_linear, quantize(padded, "fp8_g128"), counts=counts, out=out),
        }

    def diff(self, mode: str, stack: QuantizedTensor) -> float:
        result = self.products[mode](stack)
        live = result[:, : self._rows].flatten(0, 1) if mode == "masked" else result
        return calc_diff(self.exact, live)


def _fp8_table() -> Table:
    return Table(
        "FP8 x FP4 against FP8 x FP8, with activations in fp8_g128; rows are per group",
        ["GB/s counts weights, activations and results; × read is its share of PyTorch's amax."],
    )


def _against_fp8(
    table: Table, matrix: Tensor, groups: int, row_counts: Sequence[int], seconds: float
) -> None:
    n, k = matrix.shape
    stacks = {name: repeated(quantize(matrix, name, rule), groups) for name, rule in RULES.items()}
    read, read_bytes = read_job()
    padded = normal(groups, CAPACITY, k, seed=1)

    for rows in row_counts:
        sweep = Sweep(matrix, padded, rows)
        products = {
            (mode, name): partial(product, w)
            for mode, product in sweep.products.items()
            for name, w in stacks.items()
        }
        read_time, *times = race([read, *map(Job, products.values())], seconds)
        time_of = dict(zip(products, times, strict=True))

        for (mode, name), time in time_of.items():
            nbytes = stacks[name].nbytes + sweep.nbytes
            table.add(
                weights=name,
                mode=mode,
                groups=groups,
                rows=rows,
                n=n,
                k=k,
                microseconds=time * 1e6,
                gb_per_s=nbytes / time / 1e9,
                gop_per_s=2 * groups * rows * n * k / time / 1e9,
                over_read=nbytes / time / (read_bytes / read_time),
                diff=sweep.diff(mode, stacks[name]),
                over_fp8=time_of[mode, FP8] / time,
            )
