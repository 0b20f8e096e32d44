"""The stateless primitives against float64."""

import math

import oracle
import pytest
import torch
from oracle import assert_identical, assert_matmul, exact_values
from primitive_runs import assert_close, compiled, owner, run, stateless_step, values

import microscale as mx
from microscale.backends import primitives as p
from microscale.numerics.gates import GATES, Gate


def packed(format, *shape):
    return mx.prepare(mx.quantize(torch.randn(shape) / shape[-1] ** 0.5, format))


def test_embed(backend):
    ids = torch.tensor([36, 0, 17, 17])
    tables = [torch.randn(37, 45).to(dtype) for dtype in oracle.DTYPES]
    for table in tables + [packed(format, 37, 45) for format in ("mxint8", "nvfp4", "fp8_b128")]:
        (result,) = compiled(p.Embed(table), 45, [])(stateless_step(ids), [])
        exact = table.double() if isinstance(table, torch.Tensor) else exact_values(table)
        assert_close(result, exact[ids], 2e-7)
    rows = torch.randperm(37)
    (result,) = compiled(p.Embed(table, rows), 45, [])(stateless_step(ids), [])
    assert_close(result, exact[rows[ids]], 2e-7)


def test_rms_norm(backend):
    x = torch.randn(3, 210) * 5
    for size, dtype, offset in zip((210, 35, 7), oracle.DTYPES, (0.0, 1.0, 0.0), strict=True):
        groups, weight = x.double().view(3, -1, size), torch.randn(size).to(dtype)
        normed = groups / (groups.square().mean(-1, keepdim=True) + 0.1).sqrt()
        result = run(p.RmsNorm, 210, [x], weight, size, 0.1, offset)
        assert_close(result, (normed * (weight.double() + offset)).flatten(1))
        assert_close(run(p.RmsNorm, 210, [x], None, size, 0.1), normed.flatten(1))


@pytest.mark.parametrize("rows", [1, 2, 7, 53])
def test_float_linear(backend, rows):
    for dtype, (groups, n, k) in zip(
        oracle.DTYPES, [(1, 37, 301), (3, 70, 48), (2, 1, 9)], strict=True
    ):
        x, bias = torch.randn(rows, groups * k), torch.randn(groups * n).to(dtype)
        weight = torch.randn(groups, n, k).to(dtype)
        matrix = torch.block_diag(*weight.double())
        result = run(p.Linear, groups * n, [x], weight.squeeze(0), bias)
        assert_matmul(result, x.double(), matrix, bias)
    weight = torch.randn(19, 18)
    result = run(p.Linear, 19, [x], weight, input_dtype=torch.bfloat16)
    assert_matmul(result, x.bfloat16().double(), weight.double())


def test_bfloat16_linear_in_whole_tiles(variant):
    x, weight, bias = torch.randn(85, 96), torch.randn(352, 96).bfloat16(), torch.randn(352)
    whole = run(p.Linear, 352, [x], weight, bias, input_dtype=torch.bfloat16)
    assert_matmul(whole, x.bfloat16().double(), weight.double(), bias)
    for rows in (1, 16, 17, 33):
        part = run(p.Linear, 352, [x[-rows:]], weight, bias, input_dtype=torch.bfloat16)
        assert torch.equal(part, whole[-rows:])


@pytest.mark.parametrize("rows", [1, 9])
def test_linears_that_share_an_input(backend, rows):
    x, bias = torch.randn(rows, 300), torch.randn(21).half()
    (v,) = values(x)
    linears = [
        p.Linear(v, packed("mxfp4", 21, 300), bias, "mxint8", torch.bfloat16),
        p.Linear(v, packed("mxfp4", 40, 300), None, "mxint8"),
        p.Linear(v, packed("mxint8", 5, 300), None, "mxint8"),
        p.Linear(v, packed("mxfp8", 21, 300), bias, "mxint8"),
        p.Linear(v, packed("mxfp4", 21, 300), None, "nvfp4"),
        p.Linear(v, packed("mxfp4", 21, 300), bias, None, torch.bfloat16),
        p.Linear(v, packed("mxfp4", 33, 300), None, None, torch.bfloat16),
        p.Linear(v, packed("nvfp4", 21, 300)),
    ]
    made = [p.Value(1 + i, op.weight.shape[0]) for i, op in enumerate(linears)]
    segment = owner().compile(list(zip(made, linears, strict=True)), [v], made)
    for result, op in zip(
        segment(stateless_step(torch.zeros(rows).long()), [x]), linears, strict=True
    ):
        format = op.activation_format
        exact = oracle.rounded(x if format else x.to(op.input_dtype), format)
        assert_matmul(result, exact, exact_values(op.weight), op.bias)


def test_columns_and_join(backend):
    x, y = torch.randn(2, 21), torch.randn(2, 6)
    assert run(p.Columns, 17, [x], 4, 17).equal(x[:, 4:])
    assert run(p.Columns, 6, [x], 1, 2, 3).equal(x[:, [1, 2, 8, 9, 15, 16]])
    assert run(p.Join, 27, [x, y]).equal(torch.cat([x, y], 1))
    parts = [part for pair in zip(x.split(7, 1), y.split(2, 1), strict=True) for part in pair]
    assert run(p.Join, 27, [x, y], 3).equal(torch.cat(parts, 1))


@pytest.mark.parametrize("width", [37, 9001])
def test_elementwise(backend, width):
    x, y = torch.randn(2, 3, width) * 4
    x[0, :4] = torch.tensor([1e4, -1e4, 1e-6, 0])
    a, b, weight = x.double(), y.double(), torch.randn(width).bfloat16()
    assert_close(run(p.Add, width, [x, y], 0.25), a + b / 4)
    assert_close(run(p.Scale, width, [x], 0.3), a * 0.3)
    for w in (weight, weight[:1]):
        assert_close(run(p.Scale, width, [x], 3, w), a * 3 * w.double())
    assert run(p.Clamp, width, [x], 2.5).equal(x.clamp(-2.5, 2.5))
    for limit in (2.5, 30):
        result = run(p.Clamp, width, [x], limit, True)
        torch.testing.assert_close(result.double(), limit * (a / limit).tanh(), rtol=1e-6, atol=0)
    for logits in (y, y[:, :1].contiguous()):
        assert_close(run(p.SigmoidGate, width, [x, logits]), a / (1 + (-logits.double()).exp()))


def test_activate(backend):
    x, up = torch.randn(2, 3, 37) * 3
    for gate in map(Gate, GATES):
        inputs = (x, up) if gate.is_gated else (x,)
        result = run(p.Activate, 37, inputs, *[None] * (2 - len(inputs)), gate)
        assert_close(result, oracle.activation(torch.cat(inputs, 1).double(), gate.name))


@pytest.mark.parametrize("is_interleaved", [False, True])
def test_rope(backend, is_interleaved):
    for head_dim, start, pairs in [(64, 0, 32), (50, 7, 19), (12, 0, 3)]:
        x, angles = torch.randn(3, 2 * head_dim), torch.randn(3, pairs)
        cos_sin = torch.cat([angles.cos(), angles.sin()], 1)
        expected = x.double()
        for first in (start, head_dim + start):
            for i in range(pairs):
                a, b = (2 * i, 2 * i + 1) if is_interleaved else (i, pairs + i)
                pair = torch.complex(expected[:, first + a], expected[:, first + b])
                pair = pair * (1j * angles[:, i].double()).exp()
                expected[:, first + a], expected[:, first + b] = pair.real, pair.imag
        options = head_dim, start, is_interleaved
        result = run(p.Rope, 2 * head_dim, [x, cos_sin], *options)
        assert_close(result, expected)


def routed(logits, op):
    if op.scoring == "softmax":
        scores = [math.exp(x) / sum(map(math.exp, logits)) for x in logits]
    else:
        scores = [1 / (1 + math.exp(-x)) for x in logits]
    rank = (
        scores
        if op.bias is None
        else [s + b for s, b in zip(scores, op.bias.tolist(), strict=True)]
    )
    size = len(logits) // op.groups
    groups = [range(first, first + size) for first in range(0, len(logits), size)]
    groups.sort(key=lambda group: -sum(sorted(rank[e] for e in group)[-2:]))
    eligible = [e for group in groups[: op.top_groups] for e in group]
    ids = sorted(eligible, key=lambda e: (-rank[e], e))[: op.top_k]
    total = sum(scores[e] for e in ids) if op.renormalizes else 1
    scales = [1] * len(logits) if op.expert_scales is None else op.expert_scales.tolist()
    return ids + [scores[e] / total * op.factor * scales[e] for e in ids]


@pytest.mark.parametrize("experts", [12, 132])
def test_route(backend, experts):
    logits = torch.randn(6, experts) * 2
    logits[0], logits[1] = 0, logits[1].round()
    bias, scales = torch.randn(experts) / 8, torch.rand(experts).bfloat16()
    for options in [
        {"top_k": 1},
        {"top_k": 12, "renormalizes": False, "expert_scales": scales},
        {"top_k": 4, "bias": bias, "factor": 2.5},
        {"top_k": 3, "scoring": "sigmoid", "renormalizes": False},
        {"top_k": 5, "scoring": "sigmoid", "bias": bias - 2, "groups": 4, "top_groups": 2},
        {"top_k": 2, "groups": 3, "top_groups": 1},
    ]:
        result = run(p.Route, 2 * options["top_k"], [logits], **options)
        expected = [routed(row, p.Route(None, **options)) for row in logits.tolist()]
        assert_close(result, torch.tensor(expected, dtype=torch.float64))


def test_route_picks_distinct_experts_whatever_the_logits(backend):
    logits = torch.tensor([[math.nan] * 20, [-math.inf] * 19 + [0], [math.inf, math.nan] * 10])
    for options in ({}, {"scoring": "sigmoid", "groups": 2}):
        result = run(p.Route, 8, [logits], 4, **options)
        assert all(len(set(ids) & set(range(20))) == 4 for ids in result[:, :4].tolist())
        assert result[0, 4:].isnan().all()


@pytest.mark.parametrize("format", [None, "mxint8"])
def test_moe(backend, format):
    x, gate = torch.randn(5, 64), Gate("clamped_swiglu")
    weights = packed("mxfp4", 4, 80, 64), packed("mxfp6", 4, 64, 40)
    biases = torch.randn(4, 80), torch.randn(4, 64).bfloat16()
    chosen, ids = torch.rand(5, 4).topk(2)
    options = *weights, *biases, gate, format, torch.bfloat16
    result = run(p.Moe, 64, [x, torch.cat([ids.float(), chosen], 1)], *options)
    exact = oracle.rounded(x if format else x.bfloat16(), format), *map(exact_values, weights)
    expected = oracle.expert_layer(*exact, ids, chosen.double(), gate.name, biases, format)
    # A GPU keeps the values between the two GEMMs in bfloat16, like its input.
    assert_close(result, expected, 2e-2 if backend == "triton" and format is None else 1e-5)


def test_values_survive_until_their_last_use(backend):
    x = torch.randn(3, 20)
    v = [p.Value(number, 20) for number in range(7)] + [p.Value(7, 40), p.Value(8, 20)]
    operations = [
        p.Scale(v[0], 2.0),
        p.Scale(v[1], 4.0),
        p.Add(v[2], v[2]),
        p.Scale(v[3], 0.0),  # Nothing reads this one.
        p.Add(v[3], v[1], -8.0),
        p.Add(v[5], v[1]),
        p.Join(v[6], v[3], 20),
        p.Columns(v[7], 1, 1, 20),
    ]
    segment = owner().compile(list(zip(v[1:], operations, strict=True)), v[:1], [v[8], v[6]])
    for rows in (3, 0, 1):
        results = segment(stateless_step(torch.zeros(rows).long()), [x[:rows]])
        assert_identical(torch.stack(results), torch.stack([16 * x[:rows], 2 * x[:rows]]))
