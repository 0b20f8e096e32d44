"""`microscale bench linear`, `grouped` and `moe` on the CPU."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..compat.deep_gemm import calc_diff
from ..ops.codec import prepare, quantize
from ..ops.experts import moe
from ..ops.matmul import grouped_linear, linear, masked_linear
from ..tensor import QuantizedTensor
from .kt_kernel import Batch, Layer, time_kt_kernel
from .measure import Job, copies_for, normal, read_job, sqnr, time_jobs
from .peers import (
    GgmlMatmul,
    GgmlWeights,
    find_ggml,
    has_torchao,
    llama_cpp_uses_amx,
    torchao_quantize,
)
from .report import Table

# Each pair is a weight format and an activation format, where None leaves bfloat16 unquantized.
_MOE_PAIRS = (
    ("mxfp4", "mxint8"),
    ("mxfp4", None),
    ("mxfp6", "mxint8"),
    ("mxfp6", None),
    ("mxfp8", None),
)
# For linear, each pair also names the llama.cpp type that it is compared with.
_LINEAR_PAIRS = (
    ("mxfp4", "mxint8", "mxfp4"),
    ("mxfp4", None, "mxfp4"),
    ("mxfp4", "mxfp8", "mxfp4"),
    ("mxfp6", "mxint8", "q6_k"),
    ("mxfp8", None, "q8_0"),
    ("mxint8", "mxint8", "q8_0"),
)
# These pairs are timed only at the smallest and the largest row count.
_MORE_LINEAR_PAIRS = (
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

# The weight formats and scale rules of DeepGEMM's benchmark. "rceil" gives power-of-two scales.
FP8 = "fp8_b128"
RULES = {FP8: None, "fp4_g32": "rceil", "fp4_g128": None}
CAPACITY = 128  # Rows per group in the masked layout.
# These are the weight shapes (N, K), group counts and rows per group of DeepGEMM's sweep.
SHAPES = ((4096, 7168), (7168, 2048), (4096, 4096))
GROUP_COUNTS = (8, 16, 32)
ROW_COUNTS = (1, 4, 8, 16, 32, 64)


class _Entry(NamedTuple):
    """One kernel to time, which becomes a row of a table."""

    kernel: str
    weights: str
    activations: str
    nbytes: float  # The bytes of weights that one repeat of the job reads.
    job: Job
    sqnr_db: float | None = None
    peer: str | None = "mxfp4"  # The llama.cpp type to compare with.


def _speed(seconds: float, nbytes: float, operations: int) -> dict[str, float]:
    rates = {"gb_per_s": nbytes / seconds / 1e9, "gop_per_s": operations / seconds / 1e9}
    return {"microseconds": seconds * 1e6, **rates}


def _add_entries(
    table: Table, entries: list[_Entry], times: list[float], rows: int, operations: int
) -> None:
    time_of = {(e.kernel, e.weights): seconds for e, seconds in zip(entries, times, strict=True)}
    float32, kt_kernel = time_of.get(("PyTorch", "float32")), time_of.get(("kt-kernel", "mxfp4"))
    for entry, seconds in zip(entries, times, strict=True):
        peer = time_of.get(("llama.cpp", entry.peer or ""))
        table.add(
            kernel=entry.kernel,
            weights=entry.weights,
            activations=entry.activations,
            rows=rows,
            **_speed(seconds, entry.nbytes, operations),
            sqnr_db=entry.sqnr_db,
            over_llama_cpp=peer and peer / seconds,
            over_kt_kernel=kt_kernel and kt_kernel / seconds,
            over_float32=float32 and float32 / seconds,
        )


def _over_each(call: Callable[[Any], object], operands: Sequence[Any]) -> Job:
    return Job(lambda: [call(operand) for operand in operands], len(operands))


def _copies(make: Callable[[], Any], quick: bool) -> list[Any]:
    first = make()
    return [first, *(make() for _ in range(0 if quick else copies_for(first.nbytes, 1) - 1))]


def repeated(q: QuantizedTensor, count: int) -> QuantizedTensor:
    """Returns a prepared stack of `count` copies of `q`, which is quicker than quantizing each."""
    codes, scales = (part.expand(count, -1, -1) for part in (q.codes, q.scales))
    return prepare(QuantizedTensor(q.format, codes, scales, (count, *q.shape), q.global_scale))


def _linear(quick: bool) -> Iterator[Table]:
    n, k = (256, 512) if quick else (4096, 7168)
    row_counts = (1, 4) if quick else (1, 4, 16, 64, 512)
    weights = normal(n, k)
    table = Table(f"linear: {n} x {k} weights, out of cache; activation rounding included")

    formats = {name for name, _, _ in _LINEAR_PAIRS + _MORE_LINEAR_PAIRS}
    copies = {name: _copies(partial(prepare, quantize(weights, name)), quick) for name in formats}
    copies |= {"float32": _copies(weights.float, quick), "bf16": _copies(weights.clone, quick)}
    peers = {}
    if ggml := find_ggml(table):
        for kind in ("mxfp4", "q6_k", "q8_0"):
            blocks = ggml.quantize(copies["float32"][0], kind)
            count = 1 if quick else copies_for(blocks.nbytes, 1)
            peers[kind] = GgmlWeights(ggml, blocks, kind, k, count)
    with_bf16 = not llama_cpp_uses_amx()
    with_torchao = with_bf16 and has_torchao(table)
    if not with_bf16:
        table.notes.append("PyTorch's bfloat16 and torchao would crash llama.cpp's AMX kernels.")

    for rows in row_counts:
        x = normal(rows, k, seed=1)
        exact, entries = x.float() @ copies["float32"][0].T, []
        pairs = _LINEAR_PAIRS + _MORE_LINEAR_PAIRS * (rows in (row_counts[0], row_counts[-1]))
        for name, activations, kind in pairs:
            matmul = partial(linear, x, activation_format=activations, out_dtype=torch.float32)
            measures = _measures(matmul, copies[name], exact)
            entries.append(_Entry("microscale", name, activations or "bf16", *measures, kind))
        for kind, loaded in peers.items():
            count = min(copies_for(loaded.nbytes, rows), len(loaded.copies))
            graph = GgmlMatmul(x, loaded, count)
            job, error = Job(graph.run, count), sqnr(exact, graph.result())
            entries.append(_Entry("llama.cpp", kind, "int8", loaded.nbytes, job, error, None))
        # Without bfloat16 instructions, PyTorch's larger bfloat16 GEMMs would take most of the run.
        for name in ("float32", "bf16") if rows <= 16 and with_bf16 else ("float32",):
            matmul = partial(torch.nn.functional.linear, x.to(copies[name][0].dtype))
            measures = _measures(matmul, copies[name], exact)
            entries.append(_Entry("PyTorch", name, name, *measures, None))
        times = time_jobs([entry.job for entry in entries], 0 if quick else 6)
        if rows == 1 and with_torchao:  # torchao is slow enough to use up the shared time limit.
            entries.append(_torchao_entry(x, weights, exact))
            times += time_jobs([entries[-1].job], 0)
        _add_entries(table, entries, times, rows, 2 * rows * n * k)
    table.notes.append(
        "llama.cpp ratios: 4-bit weights to its repacked MXFP4, 6-bit to Q6_K, 8-bit to Q8_0."
    )
    yield table


def _measures(
    matmul: Callable[[Any], Tensor], copies: list[Any], exact: Tensor
) -> tuple[int, Job, float]:
    """Returns the weights' bytes, a job that cycles through their copies, and the SQNR."""
    job = _over_each(matmul, copies[: copies_for(copies[0].nbytes, len(exact))])
    return copies[0].nbytes, job, sqnr(exact, matmul(copies[0]))


def _torchao_entry(x: Tensor, weights: Tensor, exact: Tensor) -> _Entry:
    w = torchao_quantize(weights, "mxfp4")

    def matmul() -> Tensor:  # On a CPU, torchao dequantizes the weights for every matmul.
        return torch.nn.functional.linear(x, w.dequantize(x.dtype))

    nbytes = w.qdata.nbytes + w.scale.nbytes
    return _Entry("torchao", "mxfp4", "bf16", nbytes, Job(matmul), sqnr(exact, matmul()), None)


def _linear_published(quick: bool) -> Iterator[Table]:
    """Times the dense shapes that MSLK publishes results for with its MXFP8 by MXFP4 kernel."""
    size = 512 if quick else 8192
    weights = normal(size, size).float()
    pairs = (("mxfp4", "mxfp8"), ("mxfp8", "mxfp8"), ("nvfp4", "nvfp4"), ("mxfp4", "mxfp4"))
    packed = {name: prepare(quantize(weights, name)) for name, _ in pairs}
    title = f"linear at N = K = {size}; activations are quantized beforehand, and timed apart"
    table = Table(title)

    for rows in (1, 16) if quick else (1, 16, 64, 128, 256, 512, 1024):
        x, operations = normal(rows, size, seed=1), 2 * rows * size * size
        jobs = [Job(partial(torch.nn.functional.linear, x.float(), weights))]
        for name, activations in pairs:
            matmul = partial(linear, quantize(x, activations), packed[name])
            jobs += [Job(matmul), Job(partial(quantize, x, activations))]
        baseline, *times = time_jobs(jobs, 0 if quick else 1)
        exact = x.float() @ weights.T
        for (name, activations), seconds, cast in zip(pairs, times[::2], times[1::2], strict=True):
            table.add(
                weights=name,
                activations=activations,
                rows=rows,
                **_speed(seconds, packed[name].nbytes, operations),
                tflops=operations / seconds / 1e12,
                quantize_microseconds=cast * 1e6,
                sqnr_db=sqnr(exact, linear(quantize(x, activations), packed[name])),
                over_float32=baseline / seconds,
            )
    yield table


def _grouped(quick: bool) -> Iterator[Table]:
    groups, n, k = (8, 256, 512) if quick else (8, 4096, 7168)
    row_counts, matrix = (1, 4) if quick else (1, 4, 16, 64), normal(n, k)
    table = Table(f"grouped_linear: {groups} experts of {n} x {k} in MXFP4; rows are per expert")
    w, loaded = repeated(quantize(matrix, "mxfp4"), groups), None
    if ggml := find_ggml(table):
        blocks = ggml.quantize(matrix.float(), "mxfp4").expand(groups, -1, -1)
        loaded = GgmlWeights(ggml, blocks, "mxfp4", k)

    for rows in row_counts:
        x, offsets = normal(groups * rows, k, seed=1), torch.arange(1, groups + 1) * rows
        matmul = partial(grouped_linear, x, w, offsets, activation_format="mxint8")
        error = partial(sqnr, x.float() @ matrix.float().T)
        entries = [_Entry("microscale", "mxfp4", "mxint8", w.nbytes, Job(matmul), error(matmul()))]
        if loaded:
            ids = torch.arange(groups).repeat_interleave(rows)[:, None]
            graph = GgmlMatmul(x, loaded, expert_ids=ids)
            job, result = Job(graph.run), graph.result()
            entries.append(_Entry("llama.cpp", "mxfp4", "int8", w.nbytes, job, error(result)))
        times = time_jobs([entry.job for entry in entries], 0 if quick else 6)
        _add_entries(table, entries, times, rows, 2 * len(x) * n * k)
    yield table
    yield _fp4_against_fp8([(n, k)], [groups], row_counts, 0 if quick else 3)


def _grouped_published(quick: bool) -> Iterator[Table]:
    """Times the shapes in the published results of DeepGEMM's FP8 by FP4 kernel on Hopper."""
    shapes, row_counts = ([(256, 512)], [1]) if quick else (SHAPES, ROW_COUNTS)
    yield _fp4_against_fp8(shapes, GROUP_COUNTS, row_counts, 0)


class GroupedCase:
    """Sets up contiguous and masked grouped GEMMs on padded[:, :rows], from [G, CAPACITY, K]."""

    def __init__(self, matrix: Tensor, padded: Tensor, rows: int) -> None:
        groups, n = len(padded), len(matrix)
        self.x = x = padded[:, :rows].flatten(0, 1).contiguous()
        self.exact, self._rows, packed = x.float() @ matrix.float().T, rows, quantize(x, "fp8_g128")
        self.nbytes = packed.nbytes + 2 * self.exact.numel()  # Activations and outputs.
        counts, out = torch.full((groups,), rows, device=x.device), x.new_zeros(groups, CAPACITY, n)
        self.offsets = counts.cumsum(0)
        flat_out = x.new_empty(len(x), n)
        self.matmuls = {
            "contiguous": partial(grouped_linear, packed, offsets=self.offsets, out=flat_out),
            "masked": partial(masked_linear, quantize(padded, "fp8_g128"), counts=counts, out=out),
        }

    def diff(self, mode: str, stack: QuantizedTensor) -> float:
        result = self.matmuls[mode](stack)
        live = result[:, : self._rows].flatten(0, 1) if mode == "masked" else result
        return calc_diff(self.exact, live)


def _fp4_against_fp8(
    shapes: Sequence[tuple[int, int]],
    group_counts: Sequence[int],
    row_counts: Sequence[int],
    seconds: float,
) -> Table:
    table = Table(
        "FP8 x FP4 against FP8 x FP8, with activations in fp8_g128; rows are per group",
        ["GB/s counts weights, activations and results; × read is its share of PyTorch's amax."],
    )
    read, read_bytes = read_job()
    for (n, k), groups in itertools.product(shapes, group_counts):
        matrix, padded = normal(n, k), normal(groups, CAPACITY, k, seed=1)
        stacks = {f: repeated(quantize(matrix, f, rule), groups) for f, rule in RULES.items()}
        for rows in row_counts:
            case = GroupedCase(matrix, padded, rows)
            keys = list(itertools.product(case.matmuls, stacks))
            jobs = [Job(partial(case.matmuls[mode], stacks[name])) for mode, name in keys]
            read_time, *times = time_jobs([read, *jobs], seconds)
            time_of = dict(zip(keys, times, strict=True))
            for (mode, name), time in time_of.items():
                nbytes = stacks[name].nbytes + case.nbytes
                table.add(
                    weights=name,
                    mode=mode,
                    groups=groups,
                    rows=rows,
                    n=n,
                    k=k,
                    **_speed(time, nbytes, 2 * groups * rows * n * k),
                    over_read=nbytes / time / (read_bytes / read_time),
                    diff=case.diff(mode, stacks[name]),
                    over_fp8=time_of[mode, FP8] / time,
                )
        del stacks, jobs  # Free gigabytes of weights before the next shape allocates its own.
    return table


def _moe(quick: bool) -> Iterator[Table]:
    if quick:
        yield _moe_layer("a toy", quick, experts=8, top_k=2, hidden=128, inner=64)
    else:
        yield _moe_layer("Granite 3.1 1B-A400M", quick, experts=32, top_k=8, hidden=1024, inner=512)
        yield _moe_layer("Qwen3-30B-A3B", quick, experts=128, top_k=8, hidden=2048, inner=768)


def _torch_moe(x: Tensor, gate_up: Tensor, down: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    total = torch.zeros_like(x)
    for expert in ids.unique().tolist():
        tokens, slots = torch.nonzero(ids == expert, as_tuple=True)
        g, up = (x[tokens] @ gate_up[expert].T).chunk(2, dim=-1)
        results = (torch.nn.functional.silu(g) * up) @ down[expert].T
        total.index_add_(0, tokens, results * weights[tokens, slots, None])
    return total


def _moe_layer(model: str, quick: bool, experts: int, top_k: int, hidden: int, inner: int) -> Table:
    table = Table(
        f"moe: a layer shaped like {model}'s ({top_k} of {experts} experts, H = {hidden}, "
        f"F = {inner}); rows are tokens"
    )
    matrices = (normal(2 * inner, hidden) / hidden**0.5, normal(hidden, inner) / inner**0.5)
    dense = [matrix.float().repeat(experts, 1, 1) for matrix in matrices]
    packed = {f: [repeated(quantize(m, f), experts) for m in matrices] for f, _ in _MOE_PAIRS}
    loaded = []
    if ggml := find_ggml(table):
        for matrix in matrices:
            blocks = ggml.quantize(matrix.float(), "mxfp4").expand(experts, -1, -1)
            loaded.append(GgmlWeights(ggml, blocks, "mxfp4", matrix.shape[1]))
        table.notes.append("llama.cpp is timed on its two GEMMs alone, with no gate or sum.")

    batches, seconds = [], 0 if quick else 4
    for tokens in (1, 4) if quick else (1, 16, 256):
        logits, ids = normal(tokens, experts, seed=2).float().topk(top_k)
        # One token is too quick to time, so its job routes it to every expert, top_k at a time.
        routes = [ids] if tokens > 1 else list(torch.randperm(experts).view(-1, 1, top_k))
        batches.append(Batch(normal(tokens, hidden, seed=1), routes, logits.softmax(-1)))
    gate_up, down = (quantize(matrix, "mxfp4") for matrix in matrices)
    kt_layer = Layer(gate_up, down, experts, batches, seconds / 4, torch.get_num_threads())
    kt_results = time_kt_kernel(table, kt_layer)

    for index, (x, routes, routing_weights) in enumerate(batches):
        tokens, ids = len(x), routes[0]
        used = len(ids.unique()) / experts
        layer = partial(_torch_moe, x.float(), dense[0], dense[1], weights=routing_weights)
        exact, nbytes = layer(ids), used * sum(w.nbytes for w in dense)
        entries = [_Entry("PyTorch", "float32", "float32", nbytes, _over_each(layer, routes))]
        for name, activations in _MOE_PAIRS:
            gate_up, down = packed[name]
            layer = partial(
                moe, x, gate_up, down, expert_weights=routing_weights, activation_format=activations
            )
            job, error = _over_each(layer, routes), sqnr(exact, layer(ids))
            nbytes = used * (gate_up.nbytes + down.nbytes)
            entries.append(_Entry("microscale", name, activations or "bf16", nbytes, job, error))
        if loaded:
            pairs = list(zip((x, x[:, :inner]), loaded, strict=True))
            graphs = [GgmlMatmul(a, w, expert_ids=route) for route in routes for a, w in pairs]
            job = _over_each(GgmlMatmul.run, graphs)._replace(repeats=len(routes))
            nbytes = used * sum(w.nbytes for w in loaded)
            entries.append(_Entry("llama.cpp", "mxfp4", "int8", nbytes, job))
        times = time_jobs([entry.job for entry in entries], seconds)
        for time, result in kt_results[index : index + 1]:
            nbytes, error = used * sum(w.nbytes for w in packed["mxfp4"]), sqnr(exact, result)
            entries.append(_Entry("kt-kernel", "mxfp4", "bf16", nbytes, Job(list), error))
            times.append(time)
        _add_entries(table, entries, times, tokens, 2 * ids.numel() * 3 * hidden * inner)
    return table


BENCHMARKS = {"linear": _linear, "grouped": _grouped, "moe": _moe}
PUBLISHED = {"linear": _linear_published, "grouped": _grouped_published}
