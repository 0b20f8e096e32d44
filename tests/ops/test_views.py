"""Operands whose memory does not hold their values, or is shared with something else."""

import pytest
import torch

import microscale as mx


def negative_view(tensor):
    """The same values, stored negated."""
    return torch._neg_view(-tensor)


def case(name):
    """The call, its tensor arguments, and its result in float64."""
    w, x = mx.quantize(torch.randn(2, 64, 32), "nvfp4"), torch.randn(6, 32)
    values = mx.dequantize(w).double()
    if name == "linear":
        bias = torch.randn(64)
        return mx.linear, {"x": x, "w": w[0], "bias": bias}, x.double() @ values[0].T + bias
    expected = x.double().view(2, 3, 32) @ values.mT
    if name == "grouped":
        arguments = {"x": x, "w": w, "offsets": torch.tensor([3, 6])}
        return mx.grouped_linear, arguments, expected.flatten(0, 1)
    if name == "masked":
        arguments = {"x": x.view(2, 3, 32), "w": w, "counts": torch.tensor([3, 3])}
        return mx.masked_linear, arguments, expected
    down, bias = mx.quantize(torch.randn(2, 32, 32) / 32, "fp4_g32"), torch.randn(2, 32)
    ids, weights = torch.arange(6)[:, None] // 3, torch.rand(6, 1)
    inner = torch.nn.functional.silu(expected[..., :32]) * expected[..., 32:]
    expected = (inner @ mx.dequantize(down).double().mT + bias[:, None]).flatten(0, 1) * weights
    arguments = {"x": x, "gate_up": w, "down": down, "down_bias": bias}
    return mx.moe, arguments | {"expert_ids": ids, "expert_weights": weights}, expected


def assert_close(result, expected):
    torch.testing.assert_close(result.double(), expected, rtol=1e-4, atol=1e-4)


CALLS = pytest.mark.parametrize("name", ["linear", "grouped", "masked", "moe"])


@CALLS
def test_a_negative_view_as_out(backend, name):
    call, arguments, expected = case(name)
    out = negative_view(torch.randn(expected.shape))
    assert call(**arguments, out=out) is out
    assert_close(out, expected)


def test_the_imaginary_part_of_a_conjugate_as_out(backend):
    out = torch.zeros(1, 1, dtype=torch.complex64).conj().imag
    mx.linear(torch.ones(1, 32), mx.quantize(torch.ones(1, 32), "mxfp4"), out=out)
    assert out.item() == 32


@CALLS
def test_negative_views_as_every_operand(backend, name):
    def viewed(value):
        if isinstance(value, torch.Tensor):
            return negative_view(value)
        whole = None if value.global_scale is None else negative_view(value.global_scale)
        parts = negative_view(value.codes), negative_view(value.scales)
        return mx.QuantizedTensor(value.format, *parts, global_scale=whole)

    call, arguments, expected = case(name)
    assert_close(call(**{key: viewed(value) for key, value in arguments.items()}), expected)


def test_a_zero_tensor_has_no_memory_to_read(backend):
    """Forward-mode autograd makes these."""
    w, bias = mx.quantize(torch.randn(8, 32), "mxfp4"), torch.randn(8)
    x, out = torch._efficientzerotensor(3, 32), torch.empty(3, 8)
    assert torch.equal(mx.linear(x, w, bias, out=out), bias.expand(3, 8))
    assert not mx.linear(x, w, torch._efficientzerotensor(8)).any()
    assert not mx.linear(x[1], mx.prepare(w)).any()
    assert not mx.linear(torch.zeros(32), mx.prepare(w), x[1, :8]).any()
    assert not mx.dequantize(mx.quantize(x, "mxfp4")).any()
    with pytest.raises(RuntimeError, match="immutable"):
        mx.linear(x, w, out=torch._efficientzerotensor(3, 8))


def test_out_over_the_codes_of_x(backend):
    """As in a workspace that one GEMM's input and output share."""
    x, w = (mx.quantize(torch.randn(rows, 32), "mxfp8") for rows in (8, 32))
    stack = mx.QuantizedTensor("mxfp8", w.codes.repeat(2, 1, 1), w.scales.repeat(2, 1, 1))
    out = torch.empty(8, 32)
    codes = out.view(torch.uint8).flatten()[:256].view(8, 32).copy_(x.codes)
    inside = mx.QuantizedTensor("mxfp8", codes, x.scales)
    mx.grouped_linear(inside, stack, torch.tensor([4, 8]), out=out)
    assert_close(out, mx.dequantize(x).double() @ mx.dequantize(w).double().T)


@pytest.mark.parametrize("format", ["nvfp4", "mxfp8", "fp8_g128"])
def test_a_prepared_tensor_shares_nothing_with_its_source(backend, format):
    q = mx.quantize(torch.randn(2, 16, 32), format)
    expected, prepared = mx.dequantize(q), mx.prepare(q)
    for part in (q.codes, q.scales, q.global_scale):
        if part is not None:
            part.zero_()
    assert torch.equal(mx.dequantize(prepared), expected)
    if prepared.global_scale is not None:  # It is the prepared tensor's own, and not a copy.
        prepared.global_scale.mul_(2)
        assert torch.equal(mx.dequantize(prepared), 2 * expected)
