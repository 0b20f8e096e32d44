"""The GPU benchmarks. They are timed in CUDA graphs, on weights that are larger than L2.

GB/s counts the bytes read and written, and is compared with a device-to-device copy.
"""

import copy
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..backends import use_backend
from ..backends.gpus import gpu_target
from ..backends.interface import Operand
from ..backends.triton.matmul import matmul_with_dot_scaled
from ..compat.deep_gemm import calc_diff
from ..formats import FORMATS
from ..ops.codec import dequantize, prepare, quantize
from ..ops.experts import moe
from ..ops.matmul import linear
from ..tensor import QuantizedTensor, unprepared
from ..torch_private import scaled_grouped_mm
from .matmul import CAPACITY, FP8, GROUP_COUNTS, ROW_COUNTS, RULES, SHAPES, GroupedCase, repeated
from .measure import copies_for, normal, sqnr
from .report import Table

# Maps a row's labels to the weights' bytes, the seconds and the error.
_Results = dict[tuple[str, str, str], tuple[int, float, float]]
# The weights are exact in `moe`'s check, so only bfloat16's rounding or E4M3's is left.
_MOE_LEAST_DB = {None: 42, "fp8_g128": 21}


class _Timer:
    def __init__(self, device: torch.device, quick: bool) -> None:
        self.device, self.quick = device, quick
        source = torch.rand(1 << (8 if quick else 27), device=device)
        target = torch.empty_like(source)
        # In a graph `copy_` goes to the copy engines, which are slower than a kernel on an H100.
        copies = target.copy_, partial(torch.neg, out=target)
        self.copy_rate = 2 * source.nbytes / min(self.seconds(call, [source]) for call in copies)

    def normal(self, *shape: int, seed: int = 0) -> Tensor:
        return normal(*shape, seed=seed).to(self.device)

    def copies(self, w: Any) -> list[Any]:
        return [w, *(copy.deepcopy(w) for _ in range(0 if self.quick else copies_for(w.nbytes, 1)))]

    def seconds(self, call: Callable[[Any], object], operands: Sequence[Any]) -> float:
        """Returns the median seconds of one call. Calls cycle through `operands`, to miss in L2."""
        start = time.perf_counter()
        eager = call(operands[0])  # The first call compiles the kernels.
        if self.device.type != "cuda":  # A dry run in Triton's interpreter; times mean nothing.
            return time.perf_counter() - start
        calls, samples = max(len(operands), 4), []
        # `torch.cuda.graph` leaves its own stream current if a baseline's capture fails.
        with torch.cuda.device(self.device), torch.cuda.stream(torch.cuda.current_stream()):
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                captured = call(operands[0])
                for index in range(1, calls):
                    call(operands[index % len(operands)])
            if isinstance(eager, Tensor) and isinstance(captured, Tensor):
                expected = eager.clone()
                captured.zero_()
                graph.replay()
                if not torch.equal(captured, expected):
                    raise RuntimeError("a CUDA graph's replay differs from the plain call")
            for _ in range(11):
                graph.replay()  # This keeps the GPU busy while the timed replay is launched.
                before, after = (torch.cuda.Event(enable_timing=True) for _ in range(2))
                before.record()
                graph.replay()
                after.record()
                after.synchronize()
                samples.append(before.elapsed_time(after) / 1e3 / calls)
        return statistics.median(samples)

    def baseline(
        self, table: Table, name: str, call: Callable[[Any], object], operands: Sequence[Any]
    ) -> float | None:
        """Times another library's call. If it is unavailable, adds a note and returns None."""
        try:
            return self.seconds(call, operands)
        except Exception as error:  # Private APIs and compilers raise many types of error.
            note = f"{name} is left out: {str(error).strip().splitlines()[0]}"
            table.notes += [note] * (note not in table.notes)
            return None

    def speed(self, nbytes: int, seconds: float) -> dict[str, float]:
        rate = nbytes / seconds
        rates = {"gb_per_s": rate / 1e9, "over_copy": rate / self.copy_rate}
        return {"microseconds": seconds * 1e6, **rates}


def time_codec(device: torch.device, quick: bool) -> Iterator[Table]:
    timer = _Timer(device, quick)
    x = timer.normal(*((8, 256) if quick else (16384, 8192)))
    title = f"Codecs on bfloat16 {list(x.shape)}; a copy moves {timer.copy_rate / 1e9:.0f} GB/s"
    table = Table(title)
    for name in FORMATS:
        q = quantize(x, name)
        decode = partial(dequantize, dtype=x.dtype)
        times = timer.seconds(partial(quantize, format=name), [x]), timer.seconds(decode, [q])
        error = sqnr(x[:256], decode(q)[:256])
        for kernel, seconds in zip(("quantize", "dequantize"), times, strict=True):
            speed = timer.speed(x.nbytes + q.nbytes, seconds)
            table.add(kernel=kernel, format=name, sqnr_db=error, **speed)
    yield table


def time_linear(device: torch.device, quick: bool) -> Iterator[Table]:
    timer, size = _Timer(device, quick), 128 if quick else 8192
    table = Table(f"linear at N = K = {size}; activations are quantized beforehand")
    matrix = timer.normal(size, size)
    dense, plain = timer.copies(matrix), timer.copies(quantize(matrix, "mxfp4"))
    formats = ("mxfp4", "mxfp6", "mxfp8")
    packed = {name: timer.copies(prepare(quantize(matrix, name))) for name in formats}

    for rows in (2,) if quick else (1, 16, 64, 128, 256, 512, 1024):
        x = timer.normal(rows, size, seed=1)
        x_mxfp8, exact = quantize(x, "mxfp8"), x.float() @ matrix.float().T
        out = x.new_empty(rows, size)
        bf16 = timer.seconds(partial(torch.nn.functional.linear, x), dense)
        error = sqnr(exact, torch.nn.functional.linear(x, matrix))
        results: _Results = {("PyTorch", "bf16", "bf16"): (matrix.nbytes, bf16, error)}
        pairs: list[tuple[str, Operand]] = [("mxfp4", x_mxfp8), *((name, x) for name in packed)]
        for name, operand in pairs:
            seconds, w = timer.seconds(partial(linear, operand), packed[name]), packed[name][0]
            label = "bf16" if operand is x else "mxfp8"
            results["microscale", name, label] = w.nbytes, seconds, sqnr(exact, linear(operand, w))
        dot_scaled = partial(matmul_with_dot_scaled, x_mxfp8, out=out)
        if took := timer.baseline(table, "tl.dot_scaled", dot_scaled, plain):
            results["tl.dot_scaled", "mxfp4", "mxfp8"] = plain[0].nbytes, took, sqnr(exact, out)

        for (kernel, name, label), (nbytes, seconds, error) in results.items():
            table.add(
                kernel=kernel,
                weights=name,
                activations=label,
                rows=rows,
                tflops=2 * rows * size * size / seconds / 1e12,
                sqnr_db=error,
                over_bfloat16=bf16 / seconds,
                **timer.speed(nbytes, seconds),
            )
    yield table


def time_grouped(device: torch.device, quick: bool) -> Iterator[Table]:
    timer = _Timer(device, quick)
    for n, k in ((64, 128),) if quick else SHAPES:
        table = Table(
            f"FP8 x FP4 at n = {n}, k = {k}, with activations in fp8_g128; rows are per group",
            ["× FP8 is over the fastest FP8 GEMM: ours in either mode, or PyTorch's."],
        )
        matrix = timer.normal(n, k)
        for groups in (2,) if quick else GROUP_COUNTS:
            _time_groups(timer, table, matrix, groups)
        yield table


def _time_groups(timer: _Timer, table: Table, matrix: Tensor, groups: int) -> None:
    n, k = matrix.shape
    weights = {f: repeated(quantize(matrix, f, rule), groups) for f, rule in RULES.items()}
    # DeepGEMM's calls pass unprepared weights, and the rule `amax` gives scales that do not fold.
    weights |= {f"{f}, unprepared": unprepared(w) for f, w in weights.items() if f != FP8}
    weights["fp4_g32, amax"] = repeated(quantize(matrix, "fp4_g32", "amax"), groups)
    stacks = {name: timer.copies(w) for name, w in weights.items()}
    bf16 = timer.copies(matrix.repeat(groups, 1, 1))
    fp8 = [stack.to(torch.float8_e4m3fn) for stack in bf16 + bf16]
    padded = timer.normal(groups, CAPACITY, k, seed=1)

    for rows in ROW_COUNTS[:1] if timer.quick else ROW_COUNTS:
        case = GroupedCase(matrix, padded, rows)
        x, offsets = case.x, case.offsets.int()
        results: _Results = {}
        for mode, matmul in case.matmuls.items():
            for name, copies in stacks.items():
                diff, seconds = case.diff(mode, copies[0]), timer.seconds(matmul, copies)
                results["microscale", name, mode] = copies[0].nbytes, seconds, diff
        scales = case.exact.new_ones(len(x)), case.exact.new_ones(groups, n)
        for name, call, copies in (
            ("fp8", partial(_torch_fp8, x.to(torch.float8_e4m3fn), scales, offsets), fp8),
            ("bf16", partial(_torch_bf16, x, offsets), bf16),
        ):
            if took := timer.baseline(table, f"PyTorch's grouped {name} GEMM", call, copies):
                diff = calc_diff(case.exact, call(copies[0]))
                results["PyTorch", name, "contiguous"] = copies[0].nbytes, took, diff

        fastest = min(s for (_, name, _), (_, s, _) in results.items() if name in (FP8, "fp8"))
        for (kernel, name, mode), (nbytes, seconds, error) in results.items():
            row = {"kernel": kernel, "weights": name, "mode": mode, "groups": groups, "rows": rows}
            speed = timer.speed(nbytes + case.nbytes, seconds)
            table.add(**row, diff=error, over_fp8=fastest / seconds, **speed)


def _torch_fp8(x: Tensor, scales: tuple[Tensor, Tensor], offsets: Tensor, w: Tensor) -> Tensor:
    if x.is_cuda and gpu_target(x.device).name == "sm_103":
        raise RuntimeError("it is reported to trap on sm_103, which would end every later timing")
    return scaled_grouped_mm(x, w.mT, *scales, offs=offsets, out_dtype=torch.bfloat16)


def _torch_bf16(x: Tensor, offsets: Tensor, w: Tensor) -> Tensor:
    return torch.nn.functional.grouped_mm(x, w.mT, offs=offsets)


def time_moe(device: torch.device, quick: bool) -> Iterator[Table]:
    timer = _Timer(device, quick)
    experts, top_k, hidden, inner = (4, 2, 64, 32) if quick else (128, 8, 2048, 768)
    table = Table(f"moe: {top_k} of {experts} experts, H = {hidden}, F = {inner}; rows are tokens")
    generator = torch.Generator(device).manual_seed(0)
    gate_up, down = (
        prepare(quantize(torch.randn(shape, generator=generator, device=device) / 32, "mxfp4"))
        for shape in ((experts, 2 * inner, hidden), (experts, hidden, inner))
    )
    for tokens in (1,) if quick else (1, 16, 256):
        x = timer.normal(tokens, hidden, seed=1)
        weights, ids = timer.normal(tokens, experts, seed=2).float().softmax(-1).topk(top_k)
        exact = _float64_moe(x, gate_up, down, ids, weights)
        # Each call gets different experts, so that their weights are not in L2.
        routes = [(ids + shift) % experts for shift in range(0, experts, top_k)]
        for activations, least_db in _MOE_LEAST_DB.items():
            layer = partial(
                moe, x, gate_up, down, expert_weights=weights, activation_format=activations
            )
            nbytes = (gate_up.nbytes + down.nbytes) * len(ids.unique()) // experts
            table.add(
                weights="mxfp4",
                activations=activations or "bf16",
                rows=tokens,
                sqnr_db=sqnr(exact, layer(ids)),
                least_db=least_db,
                **timer.speed(nbytes, timer.seconds(layer, routes)),
            )
    yield table


def _float64_moe(
    x: Tensor, gate_up: QuantizedTensor, down: QuantizedTensor, ids: Tensor, weights: Tensor
) -> Tensor:
    total = torch.zeros_like(x, dtype=torch.float64)
    with use_backend("reference"):
        for expert in ids.unique().tolist():
            gate, up = (x.double() @ dequantize(gate_up[expert]).double().T).chunk(2, dim=1)
            outputs = (gate * gate.sigmoid() * up) @ dequantize(down[expert]).double().T
            total += outputs * (weights * (ids == expert)).sum(1, keepdim=True)
    return total


BENCHMARKS = {"grouped": time_grouped, "codec": time_codec, "linear": time_linear, "moe": time_moe}
