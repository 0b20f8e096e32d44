"""Seeded comparisons of a backend's primitives with those in PyTorch, for `microscale check`."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..backends import backend_for
from ..backends import primitives as p
from . import primitives as in_pytorch

_POSITIONS = 140  # A GPU splits a context of over 128 positions, and merges the parts.
_HEADS = 4


def normal(seed: int, device: torch.device, *shape: int) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").to(device)


def _attention(device: torch.device, head_dim: int, kv_heads: int, **options: Any) -> Iterator[str]:
    """Runs norm, RoPE and attention: a prefill of two sequences, and then a step of decoding."""
    is_latent, value_dim = options.get("is_latent", False), options.pop("value_dim", head_dim)
    widths = _HEADS * head_dim, kv_heads * head_dim, kv_heads * value_dim, 32
    q, k, v, cos_sin = inputs = [p.Value(*field) for field in enumerate(widths)]
    steps: list[p.Instruction] = []

    def add(operation: p.Operation, width: int) -> p.Value:
        steps.append((p.Value(len(inputs) + len(steps), width), operation))
        return steps[-1][0]

    def rotated(x: p.Value) -> p.Value:
        gain = 1 + normal(x.number, device, head_dim) / 4
        normed = add(p.RmsNorm(x, gain, head_dim, 1e-6), x.width)
        return add(p.Rope(normed, cos_sin, head_dim, head_dim - 32, is_latent), x.width)

    sizes = kv_heads, head_dim, value_dim, head_dim**-0.5
    sinks = normal(9, device, _HEADS) if "window" in options else None
    operands = rotated(q), rotated(k), None if is_latent else v
    attention = p.Attention(*operands, 0, 0, *sizes, sinks=sinks, **options)
    result, pages = add(attention, _HEADS * value_dim), _POSITIONS // p.PAGE + 1
    table = torch.arange(2 * pages, device=device).flip(0).view(2, pages)

    def run(owner: Any) -> list[Tensor]:
        shape, dtype = owner.pool_entry(attention)
        pool = torch.full((2 * pages, *shape), torch.nan, dtype=dtype, device=device)
        segment, results = owner.compile(steps, inputs, [result]), []
        for runs in ([(0, _POSITIONS, 0), (_POSITIONS, 3, 0)], [(0, 1, _POSITIONS), (1, 1, 3)]):
            places = [(s, at + i) for s, (_, rows, at) in enumerate(runs) for i in range(rows)]
            sequences, positions = torch.tensor(places, device=device).T.contiguous()
            given = [normal(x.number, device, len(places), x.width) for x in inputs]
            angles = given[-1][:, :16]
            given[-1] = torch.cat([angles.cos(), angles.sin()], 1)
            results += segment(
                p.Step(positions, positions, sequences, [table], [pool], runs), given
            )
        return results

    pairs = zip(run(backend_for(device).PRIMITIVES), run(in_pytorch), strict=True)
    for phase, (own, expected) in zip(("prefill", "decoding"), pairs, strict=True):
        # A key near a tie may round either way in the cache, which moves a result by about 1e-3.
        if not ((own - expected).abs() <= 5e-3).all():
            yield phase


def _routing(device: torch.device) -> Iterator[str]:
    logits, result = p.Value(0, 24), p.Value(1, 6)
    routes = {
        "softmax": p.Route(logits, 3),
        "sigmoid in groups": p.Route(logits, 3, "sigmoid", True, normal(1, device, 24), 4, 2, 2.5),
    }
    zeros, given = torch.zeros(5, dtype=torch.int64, device=device), [normal(2, device, 5, 24)]
    step = p.Step(zeros, zeros, zeros, [], [], None)
    owners: list[Any] = [backend_for(device).PRIMITIVES, in_pytorch]
    for name, route in routes.items():
        own, expected = (o.compile([(result, route)], [logits], [result]) for o in owners)
        if not ((own(step, given)[0] - expected(step, given)[0]).abs() <= 1e-5).all():
            yield name


CHECKS: dict[str, Callable[[torch.device], Iterator[str]]] = {
    "attention": partial(_attention, head_dim=64, kv_heads=2, cache_dtype=torch.bfloat16),
    "window and sinks": partial(
        _attention, head_dim=64, kv_heads=1, cache_dtype=torch.float16, window=135
    ),
    "latent attention": partial(
        _attention,
        head_dim=96,
        kv_heads=1,
        cache_dtype=torch.bfloat16,
        value_dim=64,
        is_latent=True,
    ),
    "routing": _routing,
}
