"""`microscale check`: seeded cases that compare a device's kernels with the reference backend.

Codecs must give the same bytes. GEMMs must agree within the error of float32 accumulation.
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from .arguments import FLOAT_DTYPES
from .backends import use_backend
from .formats import E4M3, E5M2, FORMATS
from .numerics.gates import GATES, Gate
from .ops.codec import dequantize, prepare, quantize
from .ops.experts import moe
from .ops.matmul import grouped_linear, linear, masked_linear
from .ops.primitive_checks import CHECKS, normal
from .tensor import QuantizedTensor

_ACTIVATION_FORMATS = (None, *(name for name, f in FORMATS.items() if f.block_rows == 1))
_FP8_FORMATS = [name for name, f in FORMATS.items() if f.element in (E4M3, E5M2)]
# N spans several 16-row CPU weight panels, and K exceeds the CPU kernels' chunk of 256 columns.
# Neither is a multiple of those sizes or of a format's block, so the edge handling runs.
_N, _K = 83, 300
_EXPERTS, _INNER = 5, 41


class Case(NamedTuple):
    operation: str
    format: str  # For the engine, the kind of operation.
    faults: Callable[[], Iterator[str]]


def cases(device: torch.device, thorough: bool = True) -> list[Case]:
    """Lists the cases. If not `thorough`, they are a sample that a GPU compiles few kernels for."""
    sample = {_aligned: ["mxfp4", "mxfp8_e4m3"], _grouped: ["mxfp4"], _moe: ["mxfp4"]}
    return [
        Case(check.__name__.lstrip("_"), format, partial(check, format, device, thorough))
        for check in (_codec, _linear, _aligned, _grouped, _moe)
        for format in (FORMATS if thorough else sample.get(check, FORMATS))
    ] + [Case("engine", name, partial(check, device)) for name, check in CHECKS.items()]


def _weights(values: Tensor, format: str, rule: str | None = None) -> QuantizedTensor:
    """Quantizes on the reference backend, so that a GPU compiles no encoder for a GEMM's case."""
    with use_backend("reference"):
        return quantize(values, format, rule)


def _same(a: Tensor | None, b: Tensor | None) -> bool:
    if a is None or b is None:
        return a is b
    return a.shape == b.shape and bool(((a == b) | (a.isnan() & b.isnan())).all())


def _same_parts(a: QuantizedTensor, b: QuantizedTensor) -> bool:
    return all(_same(getattr(a, p), getattr(b, p)) for p in ("codes", "scales", "global_scale"))


def _codec(format: str, device: torch.device, thorough: bool) -> Iterator[str]:
    x = normal(0, device, 2, 140, _K)
    x[1] *= torch.exp2(torch.arange(140, device=device) * 2.0 - 155)[:, None]
    x[0, 0], x[0, 1, 5], x[0, 139, 40] = 0, torch.nan, torch.inf
    x = x.view(2, 70, -1)  # Some encoders take a faster path in rows of 512 values or more.
    tensors = {"": x}
    if FORMATS[format].has_global_scale:
        # A GPU treats one matrix, or matrices of whole tiles, differently from other stacks. The
        # first part holds the NaN and the infinity. The tiny ones have subnormal global scales.
        tiny = torch.stack([x[1, :4] * 0, x[1, :4], x[1, 4:8]])
        parts = {" of one matrix": x[0], " of whole tiles": x[:, :64], " of tiny values": tiny}
        tensors |= {name: part[..., 256:384].contiguous() for name, part in parts.items()}
    dtypes = FLOAT_DTYPES if thorough else [torch.bfloat16]
    rules = FORMATS[format].rules if thorough else [FORMATS[format].default_rule]
    for (name, tensor), dtype, rule in product(tensors.items(), dtypes, rules):
        q = quantize(tensor.to(dtype), format, rule)
        with use_backend("reference"):
            expected = quantize(tensor.to(dtype), format, rule)
            values = dequantize(expected, dtype)
        if not _same_parts(q, expected):
            yield f"quantize{name} from {dtype} by the rule {rule}"
        if not _same(dequantize(expected, dtype), values):
            yield f"dequantize{name} to {dtype}"
        if not _same_parts(prepare(expected), expected):
            yield f"prepare{name}"


def _agrees(matmul: Callable[..., Tensor], tolerance: Tensor | float) -> bool:
    result = matmul(out_dtype=torch.float32)
    with use_backend("reference"):
        expected = matmul(out_dtype=torch.float32)
    return bool(((result - expected).abs() <= tolerance).all())


def _sum_tolerance(x: Tensor, w: QuantizedTensor, format: str | None = None) -> Tensor:
    """Bounds the accumulation error: K roundings of 2^-24 of the sum of the terms' magnitudes.

    FP8 tensor cores add more, because they truncate sums of 128 terms to about 14 bits. Where all
    the terms have one sign, an H100's result is 2^-11 too small.
    """
    with use_backend("reference"):
        largest = dequantize(w).abs().reshape(-1, *w.shape[-2:]).amax(0)
    in_fp8 = x.is_cuda and format in _FP8_FORMATS
    return (x.shape[-1] * 2.0**-24 + in_fp8 * 2.0**-10) * (x.float().abs() @ largest.T)


def _linear(format: str, device: torch.device, thorough: bool) -> Iterator[str]:
    w, bias = prepare(_weights(normal(1, device, _N, _K), format)), normal(2, device, _N)
    if not thorough:
        x = normal(13, device, 13, _K).bfloat16()
        if not _agrees(partial(linear, x, w, bias), _sum_tolerance(x, w)):
            yield f"13 rows of {x.dtype}"
        return
    for rows in (1, 2, 3, 4, 5, 13, 27):
        x = normal(rows, device, rows, _K).to(FLOAT_DTYPES[rows % 3])
        # Every activation format runs at 1 and 13 rows; other counts run only None and mxint8.
        every_pair = rows in (1, 13)
        for name in _ACTIVATION_FORMATS if every_pair else (None, "mxint8"):
            matmul = partial(linear, x, w, bias, activation_format=name)
            if not _agrees(matmul, _sum_tolerance(x, w, name)):
                yield f"{rows} rows of {x.dtype} with activation_format={name}"
        for name in ("mxfp8_e4m3", "nvfp4", "fp8_b128") if every_pair else ():
            if not _agrees(partial(linear, quantize(x, name), w), _sum_tolerance(x, w, name)):
                yield f"{rows} rows of {name}"


def _aligned(format: str, device: torch.device, thorough: bool) -> Iterator[str]:
    """Checks tile-aligned N and K, with K long enough for split-K, and M larger than one tile."""
    rule = "rceil" if format == "fp4_g32" else None  # This exercises backends/byte_scales.py.
    values = normal(1, device, 2, 64, 1024)
    values[1, 5, :32] *= 2.0**-20  # A GPU cannot fold scales so far apart, and takes another loop.
    stack = _weights(values, format, rule)
    prepared, counts = prepare(stack), torch.tensor([2, 63], device=device)
    x = normal(2, device, 130, 1024).bfloat16()
    for name in (None, "mxfp8_e4m3", "fp8_g128") if thorough or format == "mxfp4" else [None]:
        operand = x if name is None else quantize(x, name)
        tolerance = _sum_tolerance(x, stack, name)
        matmuls = {
            "2 rows": (partial(linear, operand[:2], prepared[0]), tolerance[:2]),
            "130 rows": (partial(linear, operand, prepared[0]), tolerance),
            "groups": (partial(grouped_linear, operand, prepared, counts.cumsum(0)), tolerance),
            "unprepared weights": (partial(linear, operand[:2], stack[0]), tolerance[:2]),
        }
        for case, (matmul, allowed) in matmuls.items():
            if not _agrees(matmul, allowed):
                yield f"{case}, with activations in {name or x.dtype}"


def _grouped(format: str, device: torch.device, thorough: bool) -> Iterator[str]:
    counts = torch.tensor([1, 31, 0, 33], device=device)
    w = prepare(_weights(normal(3, device, 4, _N, _K), format))
    x = normal(4, device, 4, 33, _K).bfloat16()
    flat = x.flatten(0, 1)
    for name in (None, "mxint8", "mxfp8_e4m3", "fp8_g128") if thorough else (None, "fp8_g128"):
        contiguous = partial(grouped_linear, flat, w, counts.cumsum(0), activation_format=name)
        if not _agrees(contiguous, _sum_tolerance(flat, w, name)):
            yield f"grouped_linear with activation_format={name}"
        masked = partial(masked_linear, x, w, counts, activation_format=name)
        if not _agrees(masked, _sum_tolerance(x, w, name)):
            yield f"masked_linear with activation_format={name}"


def _layer(format: str, device: torch.device, tokens: int, gate: str) -> Callable[..., Tensor]:
    """Returns a call of `moe`. Its outputs are near 1 and K is small, so tolerances are fixed."""
    rows = 2 * _INNER if Gate(gate).is_gated else _INNER
    gate_up = prepare(_weights(normal(5, device, _EXPERTS, rows, _N) / 4, format))
    down = prepare(_weights(normal(6, device, _EXPERTS, _N, _INNER) / _INNER, format))
    x = normal(tokens, device, tokens, _N).bfloat16()
    weights, ids = normal(9, device, tokens, _EXPERTS + 1).softmax(-1).topk(3)
    return partial(moe, x, gate_up, down, ids - 1, weights, gate=gate)


def _moe(format: str, device: torch.device, thorough: bool) -> Iterator[str]:
    biases = normal(7, device, _EXPERTS, 2 * _INNER), normal(8, device, _EXPERTS, _N)
    for tokens in (1, 19):
        layer = _layer(format, device, tokens, "silu")
        if not _agrees(partial(layer, gate_up_bias=biases[0], down_bias=biases[1]), 1e-5):
            yield f"{tokens} tokens with biases"
        # An activation near a rounding tie may go either way, moving an output by up to 5e-3.
        if not _agrees(partial(layer, activation_format="mxint8"), 5e-3):
            yield f"{tokens} tokens with activation_format=mxint8"
    gates = GATES if thorough else ["clamped_swiglu"]
    for gate in gates if format == "mxfp4" else ():  # A gate's code is the same for every format.
        limit = 1.5 if Gate(gate).has_limit else None  # About half of the values pass it.
        for tokens in (1, 19) if thorough else [1]:
            if not _agrees(partial(_layer(format, device, tokens, gate), gate_limit=limit), 1e-5):
                yield f"{tokens} tokens with the gate {gate}"
