"""Paged attention and the recurrent primitives against float64, over whole sequences."""

import oracle
import pytest
import torch
from primitive_runs import assert_close, compiled, owner, run_steps, values

from microscale.backends import primitives as p
from microscale.ops import stateful

# Three sequences are prefilled in ragged chunks and decoded, across the edges of pages.
SCHEDULE = [(15, 1, 0), (1, 1, 0), (1, 33, 2), (20, 0, 1), (1, 1, 1), (2, 28, 0), (0, 1, 1)]
LENGTHS = [sum(counts) for counts in zip(*SCHEDULE, strict=True)]


def inputs(*widths, lengths=LENGTHS):
    return [[torch.randn(length, width) for width in widths] for length in lengths]


def tolerance(backend):
    """On tensor cores, queries and probabilities are two bfloat16 terms, or about 17 bits."""
    return 3e-5 if backend == "triton" else 5e-6


def attended(op, q, k, v=None):
    def cached(x):
        x = x.view(len(x), op.kv_heads, -1)
        return oracle.rounded(x if op.cache_format else x.to(op.cache_dtype), op.cache_format)

    keys, heads = cached(k), q.shape[1] // op.head_dim
    stored = keys[..., : op.value_dim] if v is None else cached(v)
    seen = torch.ones(len(q), len(q)).tril().triu(1 - (op.window or len(q)))
    results = []
    for head, query in enumerate(q.double().split(op.head_dim, 1)):
        kv_head = head * op.kv_heads // heads
        weights = (query @ keys[:, kv_head].T * op.scale).exp() * seen
        sink = 0 if op.sinks is None else op.sinks[head].double().exp()
        results.append(weights @ stored[:, kv_head] / (weights.sum(1, keepdim=True) + sink))
    return torch.cat(results, 1)


def attention(heads, kv_heads, head_dim, value_dim, lengths=LENGTHS, **options):
    """Returns the operation, its segment and random sequences for it."""
    widths = [heads * head_dim, kv_heads * head_dim, kv_heads * value_dim]
    sequences = inputs(*widths[: 2 if options.get("is_latent") else 3], lengths=lengths)
    given = values(*sequences[0])
    sizes = kv_heads, head_dim, value_dim, head_dim**-0.5
    options = {"cache_dtype": torch.bfloat16} | options
    op = p.Attention(*[*given, None][:3], 0, 0, *sizes, **options)
    return op, compiled(op, heads * value_dim, given), sequences


ATTENTIONS = {
    "multi-head": ((2, 2, 64, 64), {"cache_dtype": torch.float32}),
    "grouped": ((14, 2, 32, 32), {}),
    "a group wider than a tile": ((18, 1, 40, 16), {}),
    "odd widths": ((3, 1, 21, 50), {"cache_dtype": torch.float16}),
    "window of 1": ((2, 1, 16, 16), {"window": 1}),
    "window of a page": ((4, 2, 16, 16), {"window": 16}),
    "window and sinks": ((4, 2, 24, 8), {"window": 19, "sinks": torch.arange(4.0).bfloat16()}),
    "latent": ((5, 1, 576, 512), {"is_latent": True}),
    "odd latent": ((6, 2, 27, 19), {"is_latent": True, "cache_dtype": torch.float32, "window": 9}),
    "mxint8": ((4, 2, 64, 40), {"cache_format": "mxint8"}),
    "mxfp8": ((9, 1, 40, 96), {"cache_format": "mxfp8_e4m3", "window": 21}),
    "mxint8 latent": ((3, 1, 80, 48), {"cache_format": "mxint8", "is_latent": True}),
}


@pytest.mark.parametrize("name", ATTENTIONS)
def test_attention(backend, name):
    sizes, options = ATTENTIONS[name]
    op, segment, sequences = attention(*sizes, **options)
    for result, given in zip(run_steps(segment, op, sequences, SCHEDULE), sequences, strict=True):
        assert_close(result, attended(op, *given), tolerance(backend))


@pytest.mark.parametrize("window", [None, 300])
def test_attention_over_a_long_sequence(backend, window, monkeypatch):
    monkeypatch.setattr(stateful, "_SCORES", 1 << 17)  # PyTorch then takes the queries in parts.
    sinks = torch.tensor([-3.0, 9.0])
    op, segment, sequences = attention(2, 1, 16, 16, [700], window=window, sinks=sinks)
    (result,) = run_steps(segment, op, sequences, [[255], [1], [1], [400], [41], [1], [1]])
    assert_close(result, attended(op, *sequences[0]), tolerance(backend))


def test_attention_to_another_layers_cache(backend):
    first, _, sequences = attention(4, 2, 24, 24, window=20)
    second = first._replace(q=p.Value(3, 96), k=None, v=None)
    made = [p.Value(3, 96), p.Value(4, 96)]
    segment = owner().compile(
        list(zip(made, (first, second), strict=True)), values(*sequences[0]), made
    )
    for result, (_, k, v) in zip(
        run_steps(segment, first, sequences, SCHEDULE), sequences, strict=True
    ):
        assert_close(result[:, 96:], attended(second, result[:, :96], k, v), tolerance(backend))


def causal_conv(width, taps, dtype, has_bias, lengths=LENGTHS):
    sequences = inputs(width, lengths=lengths)
    given, bias = values(*sequences[0]), torch.randn(width).to(dtype) if has_bias else None
    op = p.CausalConv(*given, torch.randn(width, taps).to(dtype), bias, 0, 0)
    return op, compiled(op, width, given), sequences


@pytest.mark.parametrize(
    "sizes",
    [(300, 4, torch.bfloat16, False), (37, 4, torch.float32, True), (19, 3, torch.float16, True)],
)
def test_causal_conv(backend, sizes):
    op, segment, sequences = causal_conv(*sizes)
    for result, (x,) in zip(run_steps(segment, op, sequences, SCHEDULE), sequences, strict=True):
        y = torch.zeros_like(x).double() + (0 if op.bias is None else op.bias.double())
        for delay, tap in enumerate(op.weight.double().flip(1).T):
            y[delay:] += x[: len(x) - delay].double() * tap
        assert_close(result, y / (1 + (-y).exp()))


def gated_delta(key_heads, heads, key_dim, value_dim, lengths=LENGTHS):
    widths = key_heads * key_dim, key_heads * key_dim, heads * value_dim, heads, heads
    sequences = inputs(*widths, lengths=lengths)
    sequences[0][3][3:5] = torch.tensor([[100.0], [-100.0]])  # The far ends of the softplus.
    given, constants = values(*sequences[0]), (torch.randn(heads) - 2, torch.randn(heads).half())
    op = p.GatedDelta(*given, *constants, key_dim, 0, 0)
    return op, compiled(op, heads * value_dim, given), sequences


@pytest.mark.parametrize("sizes", [(1, 2, 128, 128), (2, 6, 19, 85), (2, 2, 8, 3)])
def test_gated_delta(backend, sizes, monkeypatch):
    monkeypatch.setattr(stateful, "_DELTA_CHUNK", 13)
    op, segment, sequences = gated_delta(*sizes)
    key_heads, heads, key_dim, value_dim = sizes
    for result, given in zip(run_steps(segment, op, sequences, SCHEDULE), sequences, strict=True):
        q, k, v, a, b = (x.double() for x in given)
        q, k = (x.view(-1, key_heads, key_dim) for x in (q, k))
        q, k = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
        decay = (1 + (a + op.dt_bias).exp()) ** -op.a_log.double().exp()
        beta, expected = 1 / (1 + (-b).exp()), torch.empty_like(v)
        for head in range(heads):
            state, columns = v.new_zeros(key_dim, value_dim), slice(head * value_dim, None)
            for t in range(len(v)):
                query, key = q[t, head * key_heads // heads], k[t, head * key_heads // heads]
                state = state * decay[t, head]
                state += key.outer(beta[t, head] * (v[t, columns][:value_dim] - key @ state))
                expected[t, columns][:value_dim] = query @ state / key_dim**0.5
        assert_close(result, expected)
