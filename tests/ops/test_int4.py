"""int4_g32 holds codes and scales from other quantizers, which `quantize` would never write."""

import numpy as np
import oracle
import pytest
import torch
from oracle import assert_identical, assert_matmul

import microscale as mx
from microscale.tensor import storage


def weights(integers, steps):
    """Returns the tensor whose values are integers times steps, and those values in float64."""
    codes = oracle.pack("int4_g32", integers.numpy().astype(np.uint8) & 15)
    values = integers.double() * steps.double().repeat_interleave(32, -1)
    return mx.QuantizedTensor("int4_g32", codes, 4 * steps), values


def test_byte_layout(backend):
    q = mx.quantize(torch.tensor([7.0, -7.0, -1.0, 2.5, 3.5, -0.0]), "int4_g32")
    assert (q.codes.tolist(), q.scales.tolist()) == ([0x97, 0x2F, 0x04] + [0] * 13, [4.0])


@pytest.mark.parametrize("rows", [1, 2, 19])
def test_every_code_under_scales_of_either_sign(backend, rows):
    q, values = weights(torch.randint(-8, 8, (35, 320)), torch.randn(35, 10).bfloat16().float())
    w, x = mx.prepare(q), torch.randn(rows, 320).bfloat16()
    oracle.assert_same_bytes(w, q)
    assert_identical(mx.dequantize(w), values.float())
    for format in (None, "mxint8", "mxfp4"):
        result = mx.linear(x, w, activation_format=format, out_dtype=torch.float32)
        assert_matmul(result, oracle.rounded(x, format), values)
    assert_matmul(mx.linear(q[:rows], w, out_dtype=torch.float32), values[:rows], values)


@pytest.mark.parametrize("rows", [1, 9])
def test_the_largest_sums_are_exact_on_the_fast_kernels(variant, rows):
    q, values = weights(torch.tensor([[-8], [7]]).expand(2, 256), torch.ones(2, 8))
    w, scales = mx.prepare(q), torch.full((rows, 8), 127, dtype=torch.uint8)
    assert storage(w).layout.ordinary
    for code in (0x80, 0x7F):
        x = mx.QuantizedTensor("mxint8", torch.full((rows, 256), code, dtype=torch.uint8), scales)
        result = mx.linear(x, w, out_dtype=torch.float32)
        assert_identical(result, (oracle.exact_values(x) @ values.T).float())


def test_a_scale_too_small_for_the_fast_kernels_keeps_its_bits(variant):
    q, _ = weights(torch.full((1, 32), 4), torch.ones(1, 1))
    w = mx.QuantizedTensor("int4_g32", q.codes, torch.tensor([[6 * 2.0**-149]]))
    assert mx.linear(torch.full((1, 32), 2.0**100), w).item() == 32 * 6 * 2.0**-49
