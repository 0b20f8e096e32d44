"""Merges primitives that one kernel runs, and finds the dtypes in which values are read."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch

from .. import primitives as p


class AddNorm(NamedTuple):
    """An Add, which makes `residual`, and the norm of its whole rows."""

    add: p.Add
    residual: p.Value
    norm: p.RmsNorm


class Heads(NamedTuple):
    """`x` after a norm of each head and then RoPE, either of which may be missing."""

    x: p.Value
    head_dim: int
    norm: p.RmsNorm | None = None
    rope: p.Rope | None = None


class FusedAttention(NamedTuple):
    attention: p.Attention
    q: Heads
    k: Heads | None
    v: Heads | None


Fused = p.Operation | AddNorm | Heads | FusedAttention


def fuse(
    instructions: Sequence[p.Instruction], outputs: Sequence[p.Value]
) -> list[tuple[p.Value, Fused, list[p.Value]]]:
    """Returns (result, operation, the values that it reads). Each Rope becomes part of a Heads."""
    uses = Counter([*outputs, *(v for _, op in instructions for v in p.inputs_of(op))])
    fused: dict[p.Value, Fused] = {}
    reads: dict[p.Value, list[p.Value]] = {}

    def absorb(value: p.Value, by: p.Value) -> None:
        del fused[value]
        reads[by] = [v for v in reads[by] if v != value] + reads.pop(value)

    def heads(x: p.Value, head_dim: int, by: p.Value, may_rotate: bool) -> Heads:
        op = fused.get(x) if uses[x] == 1 else None
        if isinstance(op, Heads) and op.head_dim == head_dim and may_rotate:
            absorb(x, by)
            return op
        if isinstance(op, p.RmsNorm) and op.size == head_dim:
            absorb(x, by)
            return Heads(op.x, head_dim, op)
        return Heads(x, head_dim)

    previous = None
    for made, op in instructions:
        fused[made], reads[made] = op, p.inputs_of(op)
        if isinstance(op, p.RmsNorm) and op.x == previous and op.size == op.x.width:
            if isinstance(add := fused[op.x], p.Add):
                absorb(op.x, made)
                fused[made] = AddNorm(add, op.x, op)
        elif isinstance(op, p.Rope):
            fused[made] = heads(op.x, op.head_dim, made, False)._replace(rope=op)
        elif isinstance(op, p.Attention):
            q = heads(op.q, op.head_dim, made, True)
            k = op.k and heads(op.k, op.head_dim, made, True)
            v = op.v and heads(op.v, op.value_dim, made, False)
            fused[made] = FusedAttention(op, q, k, v)
        previous = made
    return [(made, op, reads[made]) for made, op in fused.items()]


def read_dtypes(
    instructions: Sequence[p.Instruction], outputs: Sequence[p.Value]
) -> dict[p.Value, set[torch.dtype]]:
    """A value that every reader rounds to one dtype can be stored in it, with the same results."""
    dtypes = defaultdict(set, {value: {torch.float32} for value in outputs})
    for _, op in instructions:
        for index, value in enumerate(p.inputs_of(op)):
            if isinstance(op, p.Linear | p.Moe) and index == 0 and not op.activation_format:
                dtypes[value].add(op.input_dtype)
            else:
                dtypes[value].add(torch.float32)
    return dtypes
