"""The codec and the four matmuls stay on the device, and read nothing back."""

import pytest
import simulated_device as sim
import torch
from simulated_device import SIM

import microscale as mx

pytestmark = pytest.mark.parametrize("format", ["mxfp4", "mxfp6", "nvfp4", "fp8_b128"])


def matmuls(format, device, activation_format):
    generator = torch.Generator().manual_seed(0)
    shapes = (6, 72), (3, 80, 72), (3, 72, 40), (3, 80), (6, 2)
    x, gate_up, down, bias, weights = (
        torch.randn(shape, generator=generator).to(device) for shape in shapes
    )
    ends, counts = torch.tensor([[1, 1, 5], [2, 0, 1]], device=device)
    ids = torch.tensor([[0, 2], [1, -1], [2, 1]] * 2, device=device)
    options = {"activation_format": activation_format}
    with sim.transfers() as log:
        q, down = mx.quantize(gate_up, format), mx.prepare(mx.quantize(down, format))
        w = mx.prepare(q)
        results = [q.codes, q.scales, mx.dequantize(w), mx.dequantize(w[1:], torch.bfloat16)]
        results += [
            mx.linear(x, w[0], bias[0], **options),
            mx.linear(mx.quantize(x, "mxfp8"), q[1]),
            mx.grouped_linear(x, w, ends, **options),
            mx.masked_linear(x.view(3, 2, 72), w, counts, **options),
            mx.moe(x, w, down, ids, weights, gate_up_bias=bias, **options),
        ]
    assert {result.device for result in results} == {x.device}
    return [result.cpu() for result in results], log


@pytest.mark.parametrize("activation_format", [None, "mxfp8"])
def test_kernels(format, activation_format):
    found, log = matmuls(format, SIM, activation_format)
    assert not log
    torch.testing.assert_close(found, matmuls(format, "cpu", activation_format)[0])


def test_the_reference_backend_mixes_no_devices(format):
    with mx.use_backend("reference"):
        found, expected = (matmuls(format, device, None)[0] for device in (SIM, "cpu"))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-3)


def test_gradients(format):
    gate_up, down = (mx.quantize(torch.randn(3, *s), format) for s in ((64, 32), (32, 32)))
    values, ids = torch.randn(4, 32), torch.tensor([[0, 2], [1, -1]] * 2)

    def gradient(device):
        x, w = values.to(device, copy=True).requires_grad_(), down.to(device)
        y = mx.moe(x, gate_up.to(device), w, ids.to(device), x[:, :2])
        mx.grouped_linear(
            mx.linear(y, w[0]), w, torch.tensor([1, 1, 4]).to(device)
        ).sum().backward()
        return x.grad.cpu()

    torch.testing.assert_close(gradient(SIM), gradient("cpu"), rtol=1e-4, atol=1e-2)


def test_operands_on_two_devices_are_refused(format):
    with pytest.raises(ValueError, match="w is on cpu"):
        mx.linear(torch.ones(1, 32, device=SIM), mx.quantize(torch.ones(4, 32), format))
