"""Every gate of `moe`, against its definition in float64."""

import math
import pickle

import oracle
import pytest
import torch
from oracle import exact_values

import microscale as mx
from microscale.numerics.gates import GATES, Gate

E, H, F = 3, 72, 41
CASES = [
    {"gate": "silu"},
    {"gate": "gelu"},
    {"gate": "gelu_tanh"},
    {"gate": "relu2"},
    {"gate": "clamp_then_silu", "gate_limit": 2},
    {"gate": "silu_then_clamp", "gate_limit": 2.5},
    {"gate": "clamped_swiglu"},
    {"gate": "clamped_swiglu", "gate_alpha": 1.25, "gate_limit": 3.0},
]
every_gate = pytest.mark.parametrize("case", CASES, ids=lambda c: "-".join(map(str, c.values())))


def layer(case, tokens):
    """Returns the arguments of `moe`, and its two biases. Many values pass the gates' limits."""
    rows = F if case["gate"] == "relu2" else 2 * F
    gate_up = mx.prepare(mx.quantize(torch.randn(E, rows, H) / 2, "mxfp4"))
    down = mx.prepare(mx.quantize(torch.randn(E, H, F) / F, "mxfp6"))
    routing = torch.randint(E, (tokens, 2)), torch.rand(tokens, 2)
    biases = {"gate_up_bias": torch.randn(E, rows), "down_bias": torch.randn(E, H)}
    return (torch.randn(tokens, H), gate_up, down, *routing), biases


def expected(x, gate_up, down, ids, weights, biases, case):
    matrices = exact_values(gate_up), exact_values(down)
    return oracle.expert_layer(x.double(), *matrices, ids, weights, biases=biases, **case)


def assert_close(result, exact):
    assert (result.double() - exact).abs().max() <= 2e-6 * exact.abs().max()


def test_every_gate_has_a_case():
    assert {case["gate"] for case in CASES} == set(GATES)


@every_gate
def test_layers_match_float64(backend, case):
    for tokens in (1, 17):
        arguments, biases = layer(case, tokens)
        exact = expected(*arguments, [*biases.values()], case)
        assert_close(mx.moe(*arguments, **biases, **case), exact)


def gate_alone(g, up, case):
    """Returns the gate's result for each pair, from `moe` and from the oracle.

    Each pair is the bias of an expert of its own, since a GEMM would spread NaN from g to up.
    """
    both = g[:, None] if case["gate"] == "relu2" else torch.stack([g, up], dim=1)
    gate_up = mx.quantize(torch.zeros(*both.shape, 1), "mxfp4")
    down, ones = mx.quantize(torch.ones(len(g), 1, 1), "mxfp4"), torch.ones(len(g), 1)
    ids = torch.arange(len(g))[:, None]
    result = mx.moe(ones, gate_up, down, ids, ones, gate_up_bias=both, **case)
    return result, oracle.activation(both.double(), **case).float()


@every_gate
def test_the_whole_range(backend, case):
    steps = torch.cat([torch.linspace(0, 12, 59), torch.tensor([30, 86, 89, 200, 1e15])])
    g = torch.cat([steps, -steps])
    gate_up = mx.quantize(torch.eye(2)[None, : 1 if case["gate"] == "relu2" else 2], "mxfp4")
    x, ones = torch.stack([g, 4 * torch.randn_like(g)], dim=1), torch.ones(len(g), 1)
    down = mx.quantize(torch.ones(1, 2, 1), "mxfp4")
    arguments = (x, gate_up, down, 0 * ones.long(), ones)
    result, exact = mx.moe(*arguments, **case).double(), expected(*arguments, (None, None), case)
    torch.testing.assert_close(result, exact, rtol=2e-6, atol=1e-9)
    # The tails keep their relative accuracy, until the oracle's own 1 + tanh cancels.
    torch.testing.assert_close(result, exact, rtol=2e-5, atol=1e-14)


@every_gate
def test_nan_and_infinity(backend, case):
    values = torch.tensor([math.nan, math.inf, -math.inf, 1.5])
    pairs = torch.cartesian_prod(values, values)
    pairs = torch.cat([pairs, torch.tensor([[0, math.inf], [1e30, 1], [-1e30, 1]])])
    result, exact = gate_alone(*pairs.T, case)
    if backend == "triton":  # Its GEMM splits floats in three, and an infinity may become NaN.
        result, exact = (t.where(t.isfinite(), math.nan) for t in (result, exact))
    torch.testing.assert_close(result, exact, rtol=2e-6, atol=0, equal_nan=True)


@every_gate
def test_gradients_match_autograd_in_float64(case):
    arguments, biases = layer(case, 7)
    leaves = [t.requires_grad_() for t in (arguments[0], arguments[-1], *biases.values())]
    result = mx.moe(*arguments, **biases, **case)
    exact, incoming = expected(*arguments, [*biases.values()], case), torch.randn_like(result)
    assert_close(result, exact)
    ours, theirs = (torch.autograd.grad(y, leaves, incoming.to(y.dtype)) for y in (result, exact))
    for gradient, exact_gradient in zip(ours, theirs, strict=True):
        assert_close(gradient, exact_gradient)


@pytest.mark.parametrize("case", [CASES[3], CASES[-1]], ids=["ungated", "constants"])
def test_compiling_keeps_the_gate(case):
    (x, *rest), _ = layer(case, 4)
    run = torch.compile(lambda x: mx.moe(x, *rest, **case), fullgraph=True, backend="aot_eager")
    assert_close(run(x), expected(x, *rest, (None, None), case))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gate": "clamp_then_silu"}, "clamp_then_silu needs gate_limit"),
        ({"gate_limit": 7}, "silu takes no gate_limit"),
        ({"gate": "silu_then_clamp", "gate_limit": 7, "gate_alpha": 2}, "takes no gate_alpha"),
        ({"gate": "clamped_swiglu", "gate_limit": 0}, "gate_limit is 0, but must be a positive"),
        ({"gate": "clamped_swiglu", "gate_limit": math.nan}, "gate_limit is nan"),
        ({"gate": "clamped_swiglu", "gate_alpha": "2"}, "gate_alpha is '2'"),
        ({"gate": "relu2"}, r"down.*\[3, 72, 41\].*\[3, 72, 82\]"),
    ],
)
def test_bad_gates_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        mx.moe(*layer(CASES[0], 2)[0], **options)


def test_a_gate_pickled_as_name_alpha_and_limit_still_loads():
    stored = (
        b"cmicroscale.backends.interface\nGate\n)\x81(dVname\nVclamped_swiglu\nsValpha\nF1.5\n"
        b"sVlimit\nF4.0\nsb."
    )
    assert pickle.loads(stored).formula == Gate("clamped_swiglu", 1.5, 4.0).formula
