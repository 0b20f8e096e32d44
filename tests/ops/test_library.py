"""The matmuls under autograd, torch.compile and the meta device."""

import oracle
import pytest
import torch
from oracle import assert_identical, exact_values
from torch.fx.experimental.proxy_tensor import make_fx

import microscale as mx
from microscale.ops.custom_ops import flatten


def weights(format, *shape):
    return mx.prepare(mx.quantize(torch.randn(shape) / 2, format))


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


def assert_gradients(result, exact, leaves):
    direction = torch.randn(result.shape)
    ours = torch.autograd.grad(result, leaves, direction)
    for got, wanted in zip(
        ours, torch.autograd.grad(exact, leaves, direction.double()), strict=True
    ):
        torch.testing.assert_close(got, wanted, rtol=1e-4, atol=1e-5 * wanted.abs().max())


@pytest.mark.parametrize("format", ["mxfp4", "nvfp4", "fp8_b128"])
@pytest.mark.parametrize("activation_format", [None, "mxint8"])
def test_linear_gradients(format, activation_format):
    x, bias, w = leaf(2, 3, 70), leaf(133), weights(format, 133, 70)
    result = mx.linear(x, w, bias, activation_format=activation_format)
    assert_gradients(result, x.double() @ exact_values(w).T + bias, [x, bias])


def test_gradients_of_groups():
    w, x = weights("mxfp6", 3, 20, 40), leaf(3, 4, 40)
    exact = x.double() @ exact_values(w).mT
    counts = torch.tensor([4, 0, 2])
    live = (torch.arange(4) < counts[:, None])[..., None]
    assert_gradients(mx.masked_linear(x, w, counts), exact * live, [x])
    exact = (x.double() @ exact_values(w).mT).flatten(0, 1) * (torch.arange(12) < 9)[:, None]
    assert_gradients(mx.grouped_linear(x.flatten(0, 1), w, torch.tensor([4, 8, 9])), exact, [x])


def test_moe_gradients_with_skipped_choices():
    gate_up, down = weights("mxfp4", 4, 40, 96), weights("mxfp8", 4, 96, 20)
    x, routing, biases = leaf(7, 96), leaf(7, 2), (leaf(4, 40), leaf(4, 96))
    ids = torch.randint(-1, 4, (7, 2))
    result = mx.moe(x, gate_up, down, ids, routing, gate_up_bias=biases[0], down_bias=biases[1])
    exact = oracle.expert_layer(
        x.double(), exact_values(gate_up), exact_values(down), ids, routing, "silu", biases
    )
    assert_gradients(result, exact, [x, routing, *biases])


def test_gradients_come_in_the_dtype_of_their_input():
    x, w = leaf(3, 32).bfloat16().detach().requires_grad_(), weights("mxfp4", 8, 32)
    mx.linear(x, w).sum().backward()
    assert torch.equal(x.grad, exact_values(w).sum(0).bfloat16().expand(3, 32))


def test_an_adapter_trains_through_packed_weights():
    first, second = weights("mxfp4", 32, 32), weights("mxfp4", 16, 32)
    x, a, b = torch.randn(64, 32), leaf(32, 2), torch.zeros(2, 32, requires_grad=True)
    target = mx.linear(mx.linear(x, first) + x[:, :2] @ torch.randn(2, 32), second)
    optimizer, losses = torch.optim.Adam([a, b], lr=0.05), []
    for _ in range(300):
        loss = (mx.linear(mx.linear(x, first) + x @ a @ b, second) - target).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < losses[0] / 100


def test_no_gradient_is_dropped_in_silence():
    x, w = leaf(2, 32), weights("mxfp4", 8, 32)
    with pytest.raises(RuntimeError, match="out= cannot carry a gradient"):
        mx.linear(x, w, out=torch.empty(2, 8))
    with pytest.raises(RuntimeError, match="activation_format="):
        mx.linear(mx.quantize(x, "mxfp8")[:1], w)
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(lambda x: mx.linear(x, w), (x.detach(),), (torch.ones(2, 32),))
    (first,) = torch.autograd.grad(mx.linear(x, w).square().sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="no autograd formula"):
        first.sum().backward()


def test_overwriting_a_saved_tensor_is_noticed():
    saved, factor = torch.ones(2, 8), leaf(2, 8)
    result = (saved * factor).sum()
    mx.linear(torch.ones(2, 32), weights("mxfp4", 8, 32), out=saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.backward()


@pytest.mark.parametrize("format", ["mxfp4", "nvfp4", "fp8_b128"])
def test_opcheck(format):
    operators, check = torch.ops.microscale, torch.library.opcheck
    w, stack, down = weights(format, 20, 40), weights(format, 2, 20, 40), weights(format, 2, 40, 10)
    name, f32, two = w.format, torch.float32, torch.tensor([1, 3])
    check(operators.quantize, (torch.randn(3, 40), name, "amax" if format != "mxfp4" else "even"))
    check(operators.dequantize, (*flatten(w), None, f32))
    check(operators.dequantize, (*flatten(w), two, torch.bfloat16))
    check(operators.multiply, (*flatten(leaf(3, 40)), *flatten(w), None, None, leaf(20), None, f32))
    check(
        operators.multiply, (*flatten(leaf(3, 40)), *flatten(stack), two, None, None, "mxint8", f32)
    )
    x = mx.quantize(torch.randn(2, 3, 40), "mxfp8")
    check(operators.multiply, (*flatten(x), *flatten(stack), None, two, None, None, f32))
    check(operators.multiply_backward, (*flatten(stack), two, None, torch.randn(3, 20)))

    layer = (*flatten(stack), *flatten(down))
    gate, ids = ("silu", 1.0, 1.0), torch.randint(-1, 2, (3, 2))
    check(
        operators.moe,
        (*flatten(leaf(3, 40)), *layer, leaf(2, 20), None, *gate, ids, leaf(3, 2), None, f32),
    )
    x = torch.randn(3, 40)
    check(
        operators.moe_backward,
        (*flatten(x), *layer, None, None, *gate, ids, torch.rand(3, 2), None, x),
    )


def every_operation(x, w, stack, down, ids):
    y = mx.linear(x, w, x[0], activation_format="mxint8")
    y = y + mx.moe(x, stack, down, ids, x[:, :2])
    y = y + mx.grouped_linear(x, stack, ids[0] + 1)
    q = mx.quantize(x.detach(), "nvfp4")
    y = y + mx.dequantize(q) + mx.linear(q, w)
    out = torch.ones(2, len(x), 40, device=x.device)
    mx.masked_linear(x.detach().expand(2, -1, -1), stack, ids[0] + 1, out=out)
    return y + out.sum(0)


def operands():
    return weights("mxfp6", 40, 40), weights("mxfp4", 2, 40, 40), weights("nvfp4", 2, 40, 20)


@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_compiles_as_one_graph(compiler):
    torch.compiler.reset()
    compiled, packed = torch.compile(every_operation, fullgraph=True, backend=compiler), operands()
    for rows in (3, 5):  # the second size makes the shapes dynamic
        x, ids = leaf(rows, 40), torch.tensor([[0, 1]]).expand(rows, 2)
        result, eager = compiled(x, *packed, ids), every_operation(x, *packed, ids)
        torch.testing.assert_close(result, eager)
        assert_gradients(result, eager.double(), [x])


def test_meta_tensors():
    x, ids = torch.empty(3, 40, device="meta"), torch.empty(3, 2, dtype=torch.long, device="meta")
    result = every_operation(x, *(mx.prepare(w.to("meta")) for w in operands()), ids)
    assert (result.shape, result.device.type) == ((3, 40), "meta")


def test_tracing_records_the_call_and_not_its_result():
    w, x = weights("mxfp4", 8, 32), torch.randn(2, 32)
    graph = make_fx(lambda x: mx.linear(x, w))(torch.zeros(2, 32))
    assert_identical(graph(x), mx.linear(x, w))
