"""Causal attention over a paged KV cache, with an online softmax in base 2.

A tile is up to `tokens` rows of one sequence, times `tile_heads` query heads of one KV head. It
reads only the positions that its rows see. Every row has a program, but only the first of a tile
does any work, so the host need not know where sequences begin.

The positions may be split between programs, whose results `merge_kernel` then merges.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .dots import dot_terms, load_operand
from .numbers import load_floats, store_floats
from .rope import PAGE
from .views import load_view

LOG2_E = tl.constexpr(1.4426950408889634)


class AttentionPlan(NamedTuple):
    """A key is read in two parts, so that a width such as 576 is not padded to 1,024.

    Each `block_` is a power of two. In latent attention the first part is also the value.
    """

    kv_heads: int
    group: int  # The query heads of one KV head.
    head_dim: int
    value_dim: int
    stored: int  # The elements of one head at one position: the key, and then any value.
    window: int  # 0 means none.
    first_part: int
    block_first: int
    block_second: int  # 0 means that there is no second part.
    block_value: int
    block_queries: int
    block_keys: int
    tokens: int
    tile_heads: int
    terms: int  # Queries and probabilities are split into this many terms of the cache's type.
    least_split: int  # The fewest positions in a split. It is a multiple of block_keys.


@triton.jit(
    do_not_specialize=[
        *("positions", "sequences", "table", "height", "columns", "pages", "rows", "splits")
    ]
)
def attention_kernel(
    q: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    parts: tl.tensor,
    log_sums: tl.tensor,
    pool: tl.tensor,
    positions: tl.tensor,
    sequences: tl.tensor,
    table: tl.tensor,
    height: tl.tensor,
    columns: tl.tensor,
    pages: tl.tensor,
    rows: tl.tensor,
    splits: tl.tensor,
    scale: tl.tensor,
    Q: tl.constexpr,
    PLAN: tl.constexpr,
) -> None:
    """Writes `out`, or if it splits, `parts` [rows, heads, splits, value_dim] and `log_sums`.

    A position that the table [height, columns] gives no page of the pool reads as zeros.
    """
    QUERIES: tl.constexpr = PLAN.block_queries
    KEYS: tl.constexpr = PLAN.block_keys
    VALUE: tl.constexpr = PLAN.block_value
    HEAD_TILES: tl.constexpr = (PLAN.group + PLAN.tile_heads - 1) // PLAN.tile_heads
    # The grid runs backward through the rows, so that a prompt's longest tiles start first.
    row, split = (rows - 1 - tl.program_id(0)).to(tl.int64), tl.program_id(2)
    sequence = tl.load(sequences + row)
    position = tl.maximum(tl.minimum(tl.load(positions + row), columns * PAGE - 1), 0).to(tl.int32)
    if PLAN.tokens > 1:
        continues = tl.load(sequences + row - 1, row > 0, -1) == sequence
        if continues & (position % PLAN.tokens != 0):
            return

    query, kv_head = tl.arange(0, QUERIES), tl.program_id(1) // HEAD_TILES
    token = query // PLAN.tile_heads
    member = tl.program_id(1) % HEAD_TILES * PLAN.tile_heads + query % PLAN.tile_heads
    head = kv_head * PLAN.group + member
    valid = (member < PLAN.group) & (token < PLAN.tokens - position % PLAN.tokens)
    end = position + 1
    if PLAN.tokens > 1:
        valid &= row + token < rows
        valid &= tl.load(sequences + row + token, valid, -1) == sequence
        end += tl.max(tl.where(valid, token, 0))
    end = tl.where((sequence >= 0) & (sequence < height), tl.minimum(end, columns * PAGE), 0)
    start = tl.maximum(position + 1 - PLAN.window, 0) if PLAN.window > 0 else 0
    origin = start // PAGE * PAGE
    length = tl.cdiv(tl.cdiv(end - origin, splits), KEYS) * KEYS
    length = tl.maximum(length, PLAN.least_split)
    begin = origin + split * length
    end = tl.minimum(begin + length, end)

    own, at = (row + token)[:, None], head[:, None] * PLAN.head_dim
    first = tl.arange(0, PLAN.block_first)[None, :]
    in_first = first < PLAN.first_part
    q_first = load_view(q, own, at + first, valid[:, None] & in_first, Q) * (scale * LOG2_E)
    if PLAN.block_second > 0:
        second = PLAN.first_part + tl.arange(0, PLAN.block_second)[None, :]
        in_second = second < PLAN.head_dim
        q_second = load_view(q, own, at + second, valid[:, None] & in_second, Q) * (scale * LOG2_E)
    column = tl.arange(0, VALUE)[None, :]
    in_value = column < PLAN.value_dim

    peak = tl.full([QUERIES], float("-inf"), tl.float32)
    if sinks is not None:
        peak = tl.where(split == 0, load_floats(sinks + head, valid) * LOG2_E, peak)
    total = tl.where(peak == float("-inf"), 0.0, 1.0)
    sums = tl.zeros([QUERIES, VALUE], tl.float32)
    for step in range(begin, end, KEYS):
        key = step + tl.arange(0, KEYS)
        # Other positions may hold NaN, which a zero probability would not cancel.
        page = tl.load(table + sequence * columns + key // PAGE, (key >= start) & (key < end), -1)
        is_held = ((page >= 0) & (page < pages))[:, None]
        entry = (page * PAGE + key % PAGE) * PLAN.kv_heads + kv_head
        held = pool + entry[:, None] * PLAN.stored
        keys = load_operand(held + first, is_held & in_first)
        scores = tl.zeros([QUERIES, KEYS], tl.float32)
        scores = dot_terms(q_first, tl.trans(keys), scores, pool, PLAN.terms)
        if PLAN.block_second > 0:
            rest = load_operand(held + second, is_held & in_second)
            scores = dot_terms(q_second, tl.trans(rest), scores, pool, PLAN.terms)
        distance = (position + token)[:, None] - key[None, :]
        is_seen = distance >= 0
        if PLAN.window > 0:
            is_seen &= distance < PLAN.window
        scores = tl.where(is_seen, scores, float("-inf"))

        higher = tl.maximum(peak, tl.max(scores, 1))
        shift = tl.where(higher == float("-inf"), 0.0, higher)  # A row may have seen nothing yet.
        weights, kept = tl.exp2(scores - shift[:, None]), tl.exp2(peak - shift)
        peak, total = higher, total * kept + tl.sum(weights, 1)
        if PLAN.stored == PLAN.head_dim:
            values = keys
        else:
            values = load_operand(held + PLAN.head_dim + column, is_held & in_value)
        sums = dot_terms(weights, values, sums * kept[:, None], pool, PLAN.terms)

    place = (row + token) * (PLAN.kv_heads * PLAN.group) + head
    sums *= (1 / total)[:, None]
    if splits == 1:
        store_floats(
            out + place[:, None] * PLAN.value_dim + column, sums, valid[:, None] & in_value
        )
    else:
        part = place * splits + split
        tl.store(log_sums + part, peak + tl.log2(total), valid)
        is_used = (valid & (total != 0))[:, None]
        tl.store(parts + part[:, None] * PLAN.value_dim + column, sums, is_used & in_value)


@triton.jit(do_not_specialize=["splits"])
def merge_kernel(
    parts: tl.tensor,
    log_sums: tl.tensor,
    out: tl.tensor,
    splits: tl.tensor,
    VALUE_DIM: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Merges BLOCK columns of one head of one row. A split that saw nothing has no part."""
    place, split = tl.program_id(0).to(tl.int64), tl.arange(0, MAX_SPLITS)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    part = place * splits + split
    logs = tl.load(log_sums + part, split < splits, float("-inf"))
    weights = tl.exp2(logs - tl.max(logs))
    mask = (logs != float("-inf"))[:, None] & (column < VALUE_DIM)[None, :]
    values = tl.load(parts + part[:, None] * VALUE_DIM + column[None, :], mask, 0.0)
    merged = tl.sum(values * weights[:, None], 0) / tl.sum(weights)
    store_floats(out + place * VALUE_DIM + column, merged, column < VALUE_DIM)
