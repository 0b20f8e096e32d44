"""The norm and RoPE of each head, fused with the write to the KV cache."""

from typing import NamedTuple

import triton
import triton.language as tl

from ... import primitives
from .norm import inverse_rms
from .numbers import load_floats, store_floats
from .views import load_view

PAGE = tl.constexpr(primitives.PAGE)


class HeadPlan(NamedTuple):
    """What is done to the heads of q, k or v. A program takes `tile` heads of one row."""

    heads: int
    head_dim: int
    tile: int
    block: int  # This is head_dim, rounded up to a power of two.
    has_norm: bool
    epsilon: float
    offset: float
    rope_start: int
    pairs: int
    is_interleaved: bool


@triton.jit
def _write_heads(
    x: tl.tensor,
    weight: tl.tensor,
    cos_sin: tl.tensor,
    to: tl.tensor,
    tile: tl.tensor,
    X: tl.constexpr,
    COS_SIN: tl.constexpr,
    PLAN: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, PLAN.block)[None, :]
    head = tile * PLAN.tile + tl.arange(0, PLAN.tile)[:, None]
    mask = (head < PLAN.heads) & (column < PLAN.head_dim)
    values = load_view(x, row, head * PLAN.head_dim + column, mask, X)
    if PLAN.has_norm:
        factor = inverse_rms(values, PLAN.head_dim, PLAN.epsilon)
        values *= factor
    if weight is not None:
        values *= load_floats(weight + column, column < PLAN.head_dim) + PLAN.offset
    if cos_sin is not None:
        # Each element loads its partner too, which is in L1, rather than exchange it by shuffles.
        place = column - PLAN.rope_start
        rotates = (place >= 0) & (place < 2 * PLAN.pairs)
        if PLAN.is_interleaved:
            is_first, pair = place % 2 == 0, place // 2
            partner = tl.where(is_first, column + 1, column - 1)
        else:
            is_first, pair = place < PLAN.pairs, place % PLAN.pairs
            partner = tl.where(is_first, column + PLAN.pairs, column - PLAN.pairs)
        others = load_view(x, row, head * PLAN.head_dim + partner, mask & rotates, X)
        if PLAN.has_norm:
            others *= factor
        if weight is not None:
            others *= load_floats(weight + partner, rotates) + PLAN.offset
        cosine = load_view(cos_sin, row, pair, rotates, COS_SIN)
        sine = load_view(cos_sin, row, PLAN.pairs + pair, rotates, COS_SIN)
        rotated = values * cosine + others * tl.where(is_first, -sine, sine)
        values = tl.where(rotates, rotated, values)
    store_floats(to + head * HEAD_STRIDE + column, values, mask)


@triton.jit(do_not_specialize=["positions", "sequences", "table", "height", "columns", "pages"])
def rope_kernel(
    out: tl.tensor,
    q: tl.tensor,
    q_weight: tl.tensor,
    q_cos_sin: tl.tensor,
    k: tl.tensor,
    k_weight: tl.tensor,
    k_cos_sin: tl.tensor,
    v: tl.tensor,
    v_weight: tl.tensor,
    pool: tl.tensor,
    positions: tl.tensor,
    sequences: tl.tensor,
    table: tl.tensor,
    height: tl.tensor,
    columns: tl.tensor,
    pages: tl.tensor,
    Q: tl.constexpr,
    Q_COS_SIN: tl.constexpr,
    Q_PLAN: tl.constexpr,
    K: tl.constexpr,
    K_COS_SIN: tl.constexpr,
    K_PLAN: tl.constexpr,
    V: tl.constexpr,
    V_PLAN: tl.constexpr,
    Q_TILES: tl.constexpr,
    K_TILES: tl.constexpr,
    STORED: tl.constexpr,
) -> None:
    """Writes q to `out`, and k and v to `pool` [pages, PAGE, KV heads, STORED].

    The grid's second axis has q's tiles, then k's, then v's. Each of the three may be None. A row
    that the table [height, columns] gives no page of the pool is not written.
    """
    row, tile = tl.program_id(0).to(tl.int64), tl.program_id(1)
    if q is not None:  # noqa: SIM102, since only the outer condition is known when compiling.
        if tile < Q_TILES:
            own = out + row * Q.width
            _write_heads(q, q_weight, q_cos_sin, own, tile, Q, Q_COS_SIN, Q_PLAN, Q_PLAN.head_dim)
    if k is not None:
        position, sequence = tl.load(positions + row), tl.load(sequences + row)
        is_listed = (sequence >= 0) & (sequence < height) & (position >= 0)
        is_listed &= position // PAGE < columns
        page = tl.load(table + sequence * columns + position // PAGE, is_listed, -1)
        tile -= Q_TILES
        if (tile >= 0) & (page >= 0) & (page < pages):
            to = pool + (page * PAGE + position % PAGE) * (K_PLAN.heads * STORED)
            if tile < K_TILES:
                _write_heads(k, k_weight, k_cos_sin, to, tile, K, K_COS_SIN, K_PLAN, STORED)
            elif v is not None:
                values = to + K_PLAN.head_dim
                _write_heads(v, v_weight, None, values, tile - K_TILES, V, None, V_PLAN, STORED)
