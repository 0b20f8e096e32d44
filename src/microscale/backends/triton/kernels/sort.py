"""Sorts an MoE layer's choices by expert, in one launch and without atomics."""

import triton
import triton.language as tl


@triton.jit
def _load_ids(
    ids: tl.tensor, strides: tl.tuple, choice: tl.tensor, choices: tl.tensor, TOP_K: tl.constexpr
) -> tl.tensor:
    at = ids + choice // TOP_K * strides[0] + choice % TOP_K * strides[1]
    return tl.where(choice < choices, tl.load(at, choice < choices, 0).to(tl.int64), -1)


@triton.jit(do_not_specialize=["choices", "row_stride", "column_stride"])
def sort_kernel(
    ids: tl.tensor,
    ends: tl.tensor,
    sorted_tokens: tl.tensor,
    sorted_choices: tl.tensor,
    choices: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """A stable counting sort of `ids` [tokens, TOP_K], with a program for each expert.

    An id out of range matches no program, so its choice is in no group. The sorted entries from
    the last group's end on are not written.
    """
    expert, strides = tl.program_id(0), (row_stride, column_stride)
    lanes = tl.arange(0, WIDTH).to(tl.int64)
    earlier = tl.zeros([WIDTH], tl.int32)
    for first in range(0, choices, WIDTH):
        chosen = _load_ids(ids, strides, first + lanes, choices, TOP_K)
        earlier += ((chosen >= 0) & (chosen < expert)).to(tl.int32)
    end = tl.sum(earlier.to(tl.int64), 0)
    for first in range(0, choices, WIDTH):
        choice = first + lanes
        mine = _load_ids(ids, strides, choice, choices, TOP_K) == expert
        place = end + tl.cumsum(mine.to(tl.int32), 0) - 1
        tl.store(sorted_tokens + place, choice // TOP_K, mine)
        tl.store(sorted_choices + place, choice, mine)
        end += tl.sum(mine.to(tl.int32), 0)
    tl.store(ends + expert, end)
