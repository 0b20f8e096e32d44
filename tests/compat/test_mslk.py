import pytest
import torch
from oracle import assert_product, exact_values
from torchao.prototype.mx_formats import utils as torchao_layout
from torchao.prototype.mx_formats.mx_tensor import ScaleCalculationMode, to_mx

import microscale as mx
from microscale.compat import mslk


@pytest.mark.parametrize("shape", [(1, 1), (128, 4), (130, 9), (300, 256)])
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
def test_the_product(backend, rows):
    x, w = torch.randn(rows, 160), mx.quantize(torch.randn(140, 160), "mxfp4")
    scales, data = mslk.to_mxfp8(x)
    arguments = (
        data,
        w.codes.view(torch.float4_e2m1fn_x2),
        mslk.to_blocked(scales),
        mslk.to_blocked(w.scales),
    )
    output = torch.empty(rows, 140, dtype=torch.bfloat16)
    assert mslk.mx8mx4bf16(*arguments, output) is output
    assert torch.equal(mslk.mx8mx4bf16(*arguments), output)
    assert_product(output, exact_values(mx.quantize(x, "mxfp8")), exact_values(w))


def test_bad_input():
    scales, data = mslk.to_mxfp8(torch.ones(2, 64))
    blocked = mslk.to_blocked(scales)
    with pytest.raises(ValueError, match=r"x_scale has 4 bytes.*512.*to_blocked"):
        mslk.mx8mx4bf16(data, torch.zeros(3, 32, dtype=torch.uint8), scales, blocked)
    with pytest.raises(ValueError, match=r"\[2, 64\].*\[3, 64\]"):
        mslk.mx8mx4bf16(data, torch.zeros(3, 64, dtype=torch.uint8), blocked, blocked)
