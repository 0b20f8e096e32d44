"""The benchmarks on a GPU: timed in CUDA graphs, on weights that are larger than L2.

GB/s counts bytes read and bytes written, and the ceiling is a copy on the device.
"""

import copy
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..backends.interface import Operand
from ..backends.triton.matmul import matmul_with_dot_scaled
from ..formats import FORMATS
from ..ops.codec import dequantize, prepare, quantize
from ..ops.experts import moe
from ..ops.matmul import linear
from ..torch_private import scaled_grouped_mm
from .grouped import (
    CAPACITY,
    FP8,
    PUBLISHED_GROUPS,
    PUBLISHED_ROWS,
    PUBLISHED_SHAPES,
    RULES,
    Sweep,
    repeated,
)
from .report import Table
from .timing import copies_for, normal, sqnr


class _Timer:
    def __init__(self, device: torch.device, quick: bool) -> None:
        self.device, self.quick = device, quick
        source = torch.zeros(1 << (10 if quick else 29), dtype=torch.uint8, device=device)
        self.copy_rate = 2 * source.nbytes / self.seconds(torch.empty_like(source).copy_, [source])

    def normal(self, *shape: int, seed: int = 0) -> Tensor:
        return normal(*shape, seed=seed).to(self.device)

    def copies(self, w: Any) -> list[Any]:
        return [w, *(copy.deepcopy(w) for _ in range(0 if self.quick else copies_for(w.nbytes, 1)))]

    def seconds(self, call: Callable[[Any], object], operands: Sequence[Any]) -> float:
        """The median time of one call, going round the operands."""
        start = time.perf_counter()
        eager = call(operands[0])  # compiles
        if self.device.type != "cuda":  # a rehearsal in the interpreter, whose times mean nothing
            return time.perf_counter() - start
        calls, samples = max(len(operands), 4), []
        with torch.cuda.device(self.device):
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
                graph.replay()  # keeps the GPU busy while the timed one is launched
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
        """None, with a note, if this PyTorch or this GPU lacks the call."""
        try:
            return self.seconds(call, operands)
        except Exception as error:  # private functions and compilers refuse in many ways
            note = f"{name} is left out: {str(error).strip().splitlines()[0]}"
            table.notes += [note] * (note not in table.notes)
            return None

    def speed(self, nbytes: int, seconds: float) -> dict[str, float]:
        rate = nbytes / seconds
        return {
            "microseconds": seconds * 1e6,
            "gb_per_s": rate / 1e9,
            "over_copy": rate / self.copy_rate,
        }


def _codec(device: torch.device, quick: bool) -> Iterator[Table]:
    timer = _Timer(device, quick)
    x = timer.normal(*((8, 256) if quick else (16384, 8192)))
    table = Table(
        f"Codecs on bfloat16 {list(x.shape)}; a copy moves {timer.copy_rate / 1e9:.0f} GB/s"
    )
    for name in FORMATS:
        q = quantize(x, name)
        decode = partial(dequantize, dtype=x.dtype)
        times = timer.seconds(partial(quantize, format=name), [x]), timer.seconds(decode, [q])
        error = sqnr(x[:256], decode(q)[:256])
        for kernel, seconds in zip(("quantize", "dequantize"), times, strict=True):
            table.add(
                kernel=kernel,
                format=name,
                sqnr_db=error,
                **timer.speed(x.nbytes + q.nbytes, seconds),
            )
    yield table


def _linear(device: torch.device, quick: bool) -> Iterator[Table]:
    timer, size = _Timer(device, quick), 128 if quick else 8192
    table = Table(f"linear at N = K = {size}; activations are quantized beforehand")
    matrix = timer.normal(size, size)
    dense, plain = timer.copies(matrix), timer.copies(quantize(matrix, "mxfp4"))
    packed = {
        name: timer.copies(prepare(quantize(matrix, name))) for name in ("mxfp4", "mxfp6", "mxfp8")
    }

    for rows in (2,) if quick else (1, 16, 64, 128, 256, 512, 1024):
        x = timer.normal(rows, size, seed=1)
        narrow, exact = quantize(x, "mxfp8"), x.float() @ matrix.float().T
        out = x.new_empty(rows, size)
        bf16 = timer.seconds(partial(torch.nn.functional.linear, x), dense)
        entries: list[tuple[str, str, str, int, float | None, float | None]] = [
            ("PyTorch", "bf16", "bf16", matrix.nbytes, bf16, None)
        ]
        pairs: list[tuple[str, Operand]] = [("mxfp4", narrow), *((name, x) for name in packed)]
        for name, operand in pairs:
            seconds, w = timer.seconds(partial(linear, operand), packed[name]), packed[name][0]
            label = "mxfp8" if operand is narrow else "bf16"
            entries.append(
                ("microscale", name, label, w.nbytes, seconds, sqnr(exact, linear(operand, w)))
            )
        scaled = timer.baseline(
            table, "tl.dot_scaled", partial(matmul_with_dot_scaled, narrow, out=out), plain
        )
        entries.append(
            (
                "tl.dot_scaled",
                "mxfp4",
                "mxfp8",
                plain[0].nbytes,
                scaled,
                scaled and sqnr(exact, out),
            )
        )

        for kernel, name, label, nbytes, took, error in entries:
            if took:
                table.add(
                    kernel=kernel,
                    weights=name,
                    activations=label,
                    rows=rows,
                    tflops=2 * rows * size * size / took / 1e12,
                    sqnr_db=error,
                    over_bfloat16=bf16 / took,
                    **timer.speed(nbytes, took),
                )
    yield table


def _grouped(device: torch.device, quick: bool) -> Iterator[Table]:
    timer = _Timer(device, quick)
    for n, k in ((64, 128),) if quick else PUBLISHED_SHAPES:
        table = Table(
            f"FP8 x FP4 at n = {n}, k = {k}, with activations in fp8_g128; rows are per group",
            ["× FP8 is over the fastest FP8 product: ours in either mode, or PyTorch's."],
        )
        matrix = timer.normal(n, k)
        for groups in (2,) if quick else PUBLISHED_GROUPS:
            _time_groups(timer, table, matrix, groups)
        yield table


def _time_groups(timer: _Timer, table: Table, matrix: Tensor, groups: int) -> None:
    n, k = matrix.shape
    stacks = {
        name: timer.copies(repeated(quantize(matrix, name, rule), groups))
        for name, rule in RULES.items()
    }
    wide = timer.copies(matrix.repeat(groups, 1, 1))
    narrow = [stack.to(torch.float8_e4m3fn) for stack in wide + wide]
    padded = timer.normal(groups, CAPACITY, k, seed=1)

    for rows in PUBLISHED_ROWS[:1] if timer.quick else PUBLISHED_ROWS:
        sweep = Sweep(matrix, padded, rows)
        x, exact, offsets = sweep.x, sweep.exact, sweep.offsets
        entries: list[tuple[str, str, str, int, float | None, float | None]] = []
        for mode, product in sweep.products.items():
            for name, copies in stacks.items():
                diff, seconds = sweep.diff(mode, copies[0]), timer.seconds(product, copies)
                entries.append(("microscale", name, mode, copies[0].nbytes, seconds, diff))
        scales = exact.new_ones(len(x)), exact.new_ones(groups, n)
        for name, call, copies in (
            ("fp8", partial(_torch_fp8, x.to(torch.float8_e4m3fn), scales, offsets.int()), narrow),
            ("bf16", partial(_torch_bf16, x, offsets.int()), wide),
        ):
            took = timer.baseline(table, f"PyTorch's grouped {name} product", call, copies)
            entries.append(("PyTorch", name, "contiguous", copies[0].nbytes, took, None))

        fastest = min(took for _, name, _, _, took, _ in entries if took and name in (FP8, "fp8"))
        for kernel, name, mode, nbytes, took, error in entries:
            if took:
                speed = timer.speed(nbytes + sweep.nbytes, took)
                table.add(
                    kernel=kernel,
                    weights=name,
                    mode=mode,
                    groups=groups,
                    rows=rows,
                    diff=error,
                    over_fp8=fastest / took,
                    **speed,
                )


def _torch_fp8(x: Tensor, scales: tuple[Tensor, Tensor], offsets: Tensor, w: Tensor) -> Tensor:
    return scaled_grouped_mm(x, w.mT, *scales, offs=offsets, out_dtype=torch.bfloat16)


def _torch_bf16(x: Tensor, offsets: Tensor, w: Tensor) -> Tensor:
    return torch.nn.functional.grouped_mm(x, w.mT, offs=offsets)


def _moe(device: torch.device, quick: bool) -> Iterator[Table]:
    timer = _Timer(device, quick)
    experts, top_k, hidden, inner = (4, 2, 64, 32) if quick else (128, 8, 2048, 768)
    table = Table(f"moe: {top_k} of {experts} experts, H = {hidden}, F = {inner}; rows are tokens")
    shapes = ((2 * inner, hidden), (hidden, inner))
    gate_up, down = (
        repeated(quantize(timer.normal(*shape) / 32, "mxfp4"), experts) for shape in shapes
    )
    for tokens in (1,) if quick else (1, 16, 256):
        x = timer.normal(tokens, hidden, seed=1)
        weights, ids = timer.normal(tokens, experts, seed=2).float().softmax(-1).topk(top_k)
        routes = [(ids + shift) % experts for shift in range(0, experts, top_k)]  # past L2
        for activations in (None, "fp8_g128"):
            layer = partial(
                moe, x, gate_up, down, expert_weights=weights, activation_format=activations
            )
            nbytes = (gate_up.nbytes + down.nbytes) * len(ids.unique()) // experts
            speed = timer.speed(nbytes, timer.seconds(layer, routes))
            table.add(weights="mxfp4", activations=activations or "bf16", rows=tokens, **speed)
    yield table


BENCHMARKS = {"grouped": _grouped, "codec": _codec, "linear": _linear, "moe": _moe}
