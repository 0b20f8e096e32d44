import math

import oracle
import pytest
import torch
from oracle import ALL, assert_identical, exact_values

import microscale as mx

E, H, F = 5, 72, 41


def layer(format, tokens, top_k=3):
    gate_up = mx.prepare(mx.quantize(torch.randn(E, 2 * F, H) / 2, format))
    down = mx.prepare(mx.quantize(torch.randn(E, H, F) / F, format))
    # Ids repeat within a token, and some are -1.
    return (
        torch.randn(tokens, H),
        gate_up,
        down,
        torch.randint(-1, E, (tokens, top_k)),
        torch.rand(tokens, top_k),
    )


def expected(x, gate_up, down, ids, weights, **options):
    return oracle.expert_layer(
        x.double(), exact_values(gate_up), exact_values(down), ids, weights.double(), **options
    )


def assert_close(result, exact, tolerance=2e-6):
    assert (result.double() - exact).abs().max() <= tolerance * exact.abs().max()


@pytest.mark.parametrize("format", ALL)
@pytest.mark.parametrize("tokens", [1, 17])
def test_moe_matches_float64(backend, format, tokens):
    x, *rest = layer(format, tokens)
    biases = torch.randn(E, 2 * F), torch.randn(E, H).bfloat16()
    result = mx.moe(
        x.bfloat16(),
        *rest,
        gate_up_bias=biases[0],
        down_bias=biases[1],
        out_dtype=torch.float32,
    )
    assert_close(result, expected(x.bfloat16(), *rest, biases=biases))


@pytest.mark.parametrize("activation_format", oracle.ROW_WISE)
def test_activation_format_rounds_both_inputs(backend, activation_format):
    x, *rest = layer("mxfp4", 4)
    exact = expected(
        oracle.rounded(x, activation_format), *rest, activation_format=activation_format
    )
    assert_close(mx.moe(x, *rest, activation_format=activation_format), exact)


def test_quantized_tokens(backend):
    x, *rest = layer("mxfp6", 6)
    q = mx.quantize(x, "mxfp8")
    assert mx.moe(q, *rest).dtype == torch.bfloat16
    assert_close(mx.moe(q, *rest, out=torch.empty(6, H)), expected(exact_values(q), *rest))


def test_skipped_choices_add_nothing(backend):
    x, gate_up, down, ids, weights = layer("mxfp4", 4)
    ids[0], ids[1, 0] = -1, -1
    clean = mx.moe(x, gate_up, down, ids, weights)
    x[0], weights[1, 0] = math.nan, math.nan
    assert_identical(mx.moe(x, gate_up, down, ids, weights), clean)
    assert not clean[0].any()
    assert mx.moe(x[:0], gate_up, down, ids[:0], weights[:0]).shape == (0, H)
    assert not mx.moe(x, gate_up, down, ids[:, :0], weights[:, :0]).any()


@pytest.mark.parametrize("format", ["mxfp4", "mxfp6_e3m2", "mxint8", "fp8_b128"])
def test_with_mxint8_neither_batch_nor_threads_change_a_token(variant, format):
    x, gate_up, down, ids, weights = layer(format, 300)
    whole = mx.moe(x, gate_up, down, ids, weights, activation_format="mxint8")
    torch.set_num_threads(3)
    for rows in (slice(7, 8), slice(290, 300)):
        part = mx.moe(x[rows], gate_up, down, ids[rows], weights[rows], activation_format="mxint8")
        assert_identical(part, whole[rows])


def test_more_tokens_than_are_staged_at_once():
    arguments = layer("mxfp4", 9000)
    with mx.use_backend("reference"):
        exact = mx.moe(*arguments).double()
    assert_close(mx.moe(*arguments), exact)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"expert_ids": torch.full((2, 3), E)}, ValueError, "expert_ids holds 5, outside -1 to 4"),
        ({"expert_ids": torch.full((2, 3), -2)}, ValueError, "expert_ids holds -2"),
        ({"expert_ids": torch.zeros(3, 3).long()}, ValueError, r"\[3, 3\].*\[2, 3\]"),
        ({"expert_ids": torch.zeros(2, 3)}, TypeError, "expert_ids is torch.float32"),
        ({"expert_weights": torch.ones(2, 2)}, ValueError, r"expert_weights.*\[2, 2\].*\[2, 3\]"),
        (
            {"down": mx.quantize(torch.ones(E, F, H), "mxfp4")},
            ValueError,
            r"down.*\[5, 41, 72\].*\[5, 72, 41\]",
        ),
        ({"x": torch.ones(1, 2, H)}, ValueError, r"x has shape \[1, 2, 72\].*\[T, H\]"),
        ({"down_bias": torch.ones(H)}, ValueError, r"down_bias.*\[72\].*\[5, 72\]"),
        ({"gate": "relu"}, ValueError, "'relu'.*silu, gelu, clamped_swiglu"),
    ],
)
def test_bad_input(change, error, message):
    names = ("x", "gate_up", "down", "expert_ids", "expert_weights")
    with pytest.raises(error, match=message):
        mx.moe(**dict(zip(names, layer("mxfp4", 2), strict=True)) | change)
