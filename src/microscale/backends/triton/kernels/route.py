"""Chooses each row's experts. Ranks are compared as integers, so that NaN has an order too."""

import triton
import triton.language as tl

from .numbers import NAN_BITS, as_bits, as_float, load_floats
from .views import load_view

ABSENT = tl.constexpr(-(2**31) + 1)  # This is below the key of every float.


@triton.jit
def _flip(bits: tl.tensor) -> tl.tensor:
    """Maps a float's bits to an integer of the same order, and back."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def _keys(rank: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """NaN ranks highest, as in PyTorch's sort, and the two zeros tie."""
    bits = tl.where(rank == 0, 0, tl.where(rank == rank, as_bits(rank), NAN_BITS))
    return tl.where(mask, _flip(bits), ABSENT)


@triton.jit
def _places(keys: tl.tensor, ids: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """Numbers the COUNT highest keys from 0, with ties going to the lower id. Others get COUNT."""
    places = tl.full(keys.shape, COUNT, tl.int32)
    for place in range(COUNT):
        is_next = ids == tl.min(tl.where(keys == tl.max(keys), ids, 2**30))
        places, keys = tl.where(is_next, place, places), tl.where(is_next, ABSENT, keys)
    return places


@triton.jit
def route_kernel(
    logits: tl.tensor,
    bias: tl.tensor,
    expert_scales: tl.tensor,
    out: tl.tensor,
    out_ids: tl.tensor,
    factor: tl.tensor,
    LOGITS: tl.constexpr,
    TOP_K: tl.constexpr,
    IS_SOFTMAX: tl.constexpr,
    RENORMALIZES: tl.constexpr,
    GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """Writes one row of a Route to `out`, and its ids again to `out_ids`, as integers."""
    SIZE: tl.constexpr = LOGITS.width // GROUPS
    row = tl.program_id(0).to(tl.int64)
    group, member = tl.arange(0, BLOCK_GROUPS)[:, None], tl.arange(0, BLOCK_SIZE)[None, :]
    expert, mask = group * SIZE + member, (group < GROUPS) & (member < SIZE)
    rank = load_view(logits, row, expert, mask, LOGITS)
    if IS_SOFTMAX:
        scores = tl.where(mask, rank, float("-inf"))
        scores = tl.exp(scores - tl.max(scores))
        scores /= tl.sum(scores)
    else:
        scores = 1 / (1 + tl.exp(-rank))
    # Where it can, a softmax ranks by logit, since it can round distinct logits into ties.
    if bias is not None:
        rank = scores + load_floats(bias + expert, mask)
    elif GROUPS > 1 or not IS_SOFTMAX:
        rank = scores

    if TOP_GROUPS < GROUPS:
        keys = _keys(rank, mask)
        best = tl.max(keys, 1, keep_dims=True)
        leader = tl.min(tl.where(keys == best, member, BLOCK_SIZE), 1, keep_dims=True)
        second = tl.max(tl.where(member == leader, ABSENT, keys), 1, keep_dims=True)
        pairs = _keys(as_float(_flip(best)) + as_float(_flip(second)), group < GROUPS)
        rank = tl.where(_places(pairs, group, TOP_GROUPS) < TOP_GROUPS, rank, float("-inf"))
    places = _places(_keys(rank, mask), tl.where(mask, expert, -1), TOP_K)
    is_chosen = places < TOP_K

    if RENORMALIZES:
        scores /= tl.sum(tl.where(is_chosen, scores, 0.0)) + 1e-20
    scores *= factor
    if expert_scales is not None:
        scores *= load_floats(expert_scales + expert, is_chosen)
    tl.store(out_ids + row * TOP_K + places, expert, is_chosen)
    tl.store(out + row * 2 * TOP_K + places, expert.to(tl.float32), is_chosen)
    tl.store(out + row * 2 * TOP_K + TOP_K + places, scores, is_chosen)
