"""A repeated DeepGEMM or MSLK call against the native call on prepared weights.

python benchmarks/compat_gemm.py [N K]

The weights are N × K for each matrix, 4096 × 7168 by default. Each timing runs through copies that
add up to more than the caches hold. The native grouped call gets the same rows without padding.
"""

import functools
import sys
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

import microscale as mx
from microscale import compat
from microscale.bench.measure import PAST_CACHE_BYTES, Job, time_jobs
from microscale.compat import deep_gemm, mslk

GROUPS, CAPACITY = 8, 128
Calls = tuple[Callable[[], object], Callable[[], object]]


def random(format: str, *shape: int) -> mx.QuantizedTensor:
    """Repeats 128 random rows, which is quicker than drawing them all. Scales are powers of two."""
    q = mx.quantize(torch.randn(128, shape[-1]), format, "rceil")
    copies = (*shape[:-2], (shape[-2] + 127) // 128, 1)
    codes, scales = (part.repeat(copies)[..., : shape[-2], :] for part in (q.codes, q.scales))
    return mx.QuantizedTensor(format, codes.contiguous(), scales.contiguous())


def pair(q: mx.QuantizedTensor, packed: bool) -> tuple[Tensor, Tensor]:
    """Returns `q` as engines pass it, with column-major scales that are int32 if `packed`."""
    data = q.codes.view(torch.float8_e4m3fn if "fp8" in q.format else torch.int8)
    if packed:
        return data, deep_gemm.get_mn_major_tma_aligned_packed_ue8m0_tensor(q.scales)
    return data, deep_gemm.get_mn_major_tma_aligned_tensor(q.scales)


def deep_gemm_calls(layout: str, format: str, rows: int, n: int, k: int) -> Calls:
    packed, counts = format == "fp4_g32", torch.full((GROUPS,), rows, dtype=torch.int32)
    w = random(format, *(() if layout == "dense" else (GROUPS,)), n, k)
    b, w = pair(w, packed), mx.prepare(w)
    options = {"recipe_a": (1, 128), "recipe_b": (1, 32)} if packed else {}
    shape = {"dense": (rows,), "masked": (GROUPS, CAPACITY)}.get(layout, (GROUPS * CAPACITY,))
    x, d = random("fp8_g128", *shape, k), torch.zeros(*shape, n, dtype=torch.bfloat16)
    a = pair(x, packed)
    if layout == "dense":
        ours = functools.partial(deep_gemm.fp8_fp4_gemm_nt, a, b, d, **options)
        return ours, functools.partial(mx.linear, x, w, out=d)
    if layout == "masked":
        gemm = deep_gemm.m_grouped_fp8_fp4_gemm_nt_masked
        ours = functools.partial(gemm, a, b, d, counts, rows, **options)
        return ours, functools.partial(mx.masked_linear, x, w, counts, out=d)
    row = torch.arange(GROUPS * CAPACITY)
    is_live, is_psum = row % CAPACITY < rows, layout == "prefix sums"
    groups = row[::CAPACITY] + rows if is_psum else (row // CAPACITY).where(is_live, -1)
    contiguous = deep_gemm.m_grouped_fp8_fp4_gemm_nt_contiguous
    ours = functools.partial(contiguous, a, b, d, groups.int(), use_psum_layout=is_psum, **options)
    return ours, functools.partial(mx.grouped_linear, x[is_live], w, counts.cumsum(0))


def mslk_calls(layout: str, rows: int, n: int, k: int) -> Calls:
    count = 1 if layout == "dense" else GROUPS
    x, w = random("mxfp8", count * rows, k), random("mxfp4", count, n, k)
    x_scale = torch.cat([mslk.to_blocked(own) for own in x.scales.split(rows)])
    w_scale = torch.stack([mslk.to_blocked(own) for own in w.scales])
    xq, wq = x.codes.view(torch.float8_e4m3fn), w.codes.view(torch.float4_e2m1fn_x2)
    if layout == "dense":
        ours = functools.partial(torch.ops.mslk.mx8mx4bf16, xq, wq[0], x_scale, w_scale[0])
        return ours, functools.partial(mx.linear, x, mx.prepare(w[0]))
    ends, gemm = rows * torch.arange(1, count + 1).int(), torch.ops.mslk.mx8mx4bf16_grouped_mm
    ours = functools.partial(gemm, xq, wq.mT, x_scale, w_scale, ends)
    return ours, functools.partial(mx.grouped_linear, x, mx.prepare(w), ends)


def cases() -> Iterator[tuple[str, str, Callable[[int, int, int], Calls]]]:
    for layout in ("dense", "masked", "contiguous", "prefix sums"):
        for format in ("fp8_b128", "fp4_g32"):
            yield f"DeepGEMM {format}", layout, functools.partial(deep_gemm_calls, layout, format)
    for layout in ("dense", "grouped"):
        yield "MSLK", layout, functools.partial(mslk_calls, layout)


def in_turn(calls: tuple[Callable[[], object], ...]) -> Job:
    return Job(lambda: [call() for call in calls], len(calls))


if __name__ == "__main__":
    n, k = map(int, sys.argv[1:] or (4096, 7168))
    compat.install(force=True)
    print(f"{n} × {k} on {torch.get_num_threads()} threads: median µs, compat / native")
    for title, layout, make in cases():
        line = f"{title:18} {layout:12}"
        for rows in (1, 16):
            nbytes = n * k // (1 if "fp8" in title else 2) * (1 if layout == "dense" else GROUPS)
            copies = [make(rows, n, k) for _ in range(max(PAST_CACHE_BYTES // 2 // nbytes, 1))]
            ours, native = time_jobs([in_turn(own) for own in zip(*copies, strict=True)], 2.0)
            line += f"  {rows:2} rows {ours * 1e6:6.0f} / {native * 1e6:6.0f} = {ours / native:.2f}"
        print(line, flush=True)
