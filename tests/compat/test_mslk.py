import contextlib
import itertools

import pytest
import torch
from oracle import assert_matmul, exact_values
from torch.utils.flop_counter import FlopCounterMode
from torchao.prototype.mx_formats import utils as torchao_layout
from torchao.prototype.mx_formats.mx_tensor import ScaleCalculationMode, to_mx

import microscale as mx
from microscale.compat import _install, mslk


@pytest.mark.parametrize("shape", [(1, 1), (32, 9), (33, 5), (128, 4), (130, 9), (300, 256)])
def test_the_blocked_layout_is_torchaos(shape):
    scales = torch.randint(256, shape, dtype=torch.uint8)
    blocked = mslk.to_blocked(scales)
    assert torch.equal(blocked, torchao_layout.to_blocked(scales).flatten())
    assert torch.equal(mslk.from_blocked(blocked, *shape), scales)


def test_to_mxfp8_is_torchaos():
    x = torch.randn(50, 256).bfloat16()
    theirs = to_mx(x, torch.float8_e4m3fn, 32, ScaleCalculationMode.RCEIL)
    for our_part, their_part in zip(mslk.to_mxfp8(x), theirs, strict=True):
        assert our_part.dtype == their_part.dtype
        assert torch.equal(our_part.view(torch.uint8), their_part.view(torch.uint8))


@pytest.mark.parametrize("rows", [0, 1, 130])
def test_the_gemm(backend, rows):
    x, w = torch.randn(rows, 160), mx.quantize(torch.randn(140, 160), "mxfp4")
    scales, data = mslk.to_mxfp8(x)
    arguments = (
        data,
        w.codes.view(torch.float4_e2m1fn_x2),
        mslk.to_blocked(scales),
        mslk.to_blocked(w.scales.view(torch.int8)),
    )
    output = torch.empty(rows, 140, dtype=torch.bfloat16)
    assert mslk.mx8mx4bf16(*arguments, output) is output
    assert torch.equal(mslk.mx8mx4bf16(*arguments), output)
    assert_matmul(output, exact_values(mx.quantize(x, "mxfp8")), exact_values(w))


def test_bad_input():
    scales, data = mslk.to_mxfp8(torch.ones(2, 64))
    blocked = mslk.to_blocked(scales)
    with pytest.raises(ValueError, match=r"x_scale has 4 bytes.*512.*to_blocked"):
        mslk.mx8mx4bf16(data, torch.zeros(3, 32, dtype=torch.uint8), scales, blocked)
    with pytest.raises(ValueError, match=r"\[2, 64\].*\[3, 64\]"):
        mslk.mx8mx4bf16(data, torch.zeros(3, 64, dtype=torch.uint8), blocked, blocked)


def grouped_operands(sizes, spare_rows=0):
    """Returns the grouped call's arguments and its operands' values. Scales vary by block."""
    rows, ends = sum(sizes) + spare_rows, torch.tensor(sizes).cumsum(0).int()
    x, w = (
        mx.quantize(
            torch.randn(*shape, 5, 32).mul(2.0 ** torch.randint(8, (*shape, 5, 1))).flatten(-2),
            format,
        )
        for shape, format in (((rows,), "mxfp8"), ((len(sizes), 130), "mxfp4"))
    )
    x_scale, w_scale = (
        torch.cat([torchao_layout.to_blocked(own).flatten() for own in groups if len(own)])
        for groups in (x.scales[: sum(sizes)].split(sizes), w.scales)
    )
    data = x.codes.view(torch.float8_e4m3fn), w.codes.view(torch.float4_e2m1fn_x2).mT
    return (*data, x_scale, w_scale.view(torch.int8), ends), exact_values(x), exact_values(w)


@pytest.mark.parametrize("is_traced", [False, True])
def test_the_grouped_gemm(is_traced):
    arguments, x, w = grouped_operands([0, 1, 130, 0, 128, 40], spare_rows=100)
    output = torch.full((399, 130), 7, dtype=torch.bfloat16)
    with FlopCounterMode(display=False) if is_traced else contextlib.nullcontext():
        fresh = mslk.mx8mx4bf16_grouped_mm(*arguments)
        assert mslk.mx8mx4bf16_grouped_mm(*arguments, output) is output
    for group, (first, end) in enumerate(itertools.pairwise([0, *arguments[-1].tolist()])):
        assert_matmul(fresh[first:end], x[first:end], w[group])
    assert torch.equal(output[:299], fresh[:299])
    assert not fresh[299:].any() and (output[299:] == 7).all()


def test_bad_groups():
    (xq, wq, x_scale, w_scale, ends), _, _ = grouped_operands([3, 4])
    one_band = x_scale[: len(x_scale) // 2]
    with pytest.raises(ValueError, match=r"x_scale has 1024 bytes.*each group"):
        mslk.mx8mx4bf16_grouped_mm(xq, wq, one_band, w_scale, ends)
    with FlopCounterMode(display=False):  # The offsets are not read, as on a GPU.
        result = mslk.mx8mx4bf16_grouped_mm(xq, wq, one_band, w_scale, ends)
    assert result[:3].isfinite().all() and result[3:].isnan().all()
    for wrong in ([4, 3], [3, 8]):
        with pytest.raises(ValueError, match="must rise from 0 to at most 7"):
            mslk.mx8mx4bf16_grouped_mm(xq, wq, x_scale, w_scale, torch.tensor(wrong))
    with pytest.raises(ValueError, match=r"\[G, K / 2, N\]"):
        mslk.mx8mx4bf16_grouped_mm(xq, wq.mT, x_scale, w_scale, ends)


def test_the_operators_have_shape_functions_and_compile():
    def layer(xq, wq, x_scale, w_scale, ends, output):
        torch.ops.mslk.mx8mx4bf16(xq[:3], wq[0].mT, x_scale[:1024], w_scale[:2048], output)
        return torch.ops.mslk.mx8mx4bf16_grouped_mm(xq, wq, x_scale, w_scale, ends)

    _install._register_mslk()
    arguments, x, w = grouped_operands([3, 4])
    for run in (layer, torch.compile(layer, fullgraph=True, backend="aot_eager")):
        result = run(*arguments, output := torch.zeros(3, 130, dtype=torch.bfloat16))
        assert_matmul(output, x[:3], w[0])
        assert_matmul(result[3:], x[3:], w[1])
    result = layer(*(torch.empty_like(tensor, device="meta") for tensor in (*arguments, output)))
    assert (result.shape, result.dtype, result.is_meta) == ((7, 130), torch.bfloat16, True)
