"""Loads an operand's tile for one step of the main loop. `rows` holds a pointer to each row."""

import triton
import triton.language as tl


@triton.jit
def load_columns(
    rows: tl.tensor, first: tl.tensor, COUNT: tl.constexpr, END: tl.constexpr, EVEN_K: tl.constexpr
) -> tl.tensor:
    """Loads [rows, COUNT] from column `first`. Columns from END on are zero."""
    at = first + tl.arange(0, COUNT)[None, :]
    return tl.load(rows[:, None] + at) if EVEN_K else tl.load(rows[:, None] + at, at < END, 0)


@triton.jit
def load_packed(
    rows: tl.tensor, k: tl.tensor, COUNT: tl.constexpr, FORMAT: tl.constexpr, PLAN: tl.constexpr
) -> tl.tensor:
    """Loads the bytes of COUNT 4-bit or 8-bit codes, or the low nibbles of reordered 6-bit codes.

    Nibbles are loaded up to the end of the last block, whose padding may hold any finite value.
    """
    if FORMAT.element.bits == 8:
        packed = load_columns(rows, k, COUNT, PLAN.k, PLAN.even_k)
    else:
        END: tl.constexpr = (PLAN.k + FORMAT.block - 1) // FORMAT.block * FORMAT.block // 2
        packed = load_columns(
            rows, tl.multiple_of(k // 2, COUNT // 2), COUNT // 2, END, PLAN.even_k
        )
    return packed


@triton.jit
def load_scale(
    rows: tl.tensor, stride: tl.tensor, k: tl.tensor, FORMAT: tl.constexpr, PLAN: tl.constexpr
) -> tl.tensor:
    """Loads each row's stored scale for column k. A column past K gets the last scale."""
    if not PLAN.even_k:
        k = tl.minimum(k, PLAN.k - 1)
    return tl.load(rows + (k.to(tl.uint32) // FORMAT.block).to(tl.int64) * stride)


@triton.jit
def load_scales(
    rows: tl.tensor, stride: tl.tensor, k: tl.tensor, FORMAT: tl.constexpr, PLAN: tl.constexpr
) -> tl.tensor:
    """Loads the stored scales [rows, blocks] of a step. Blocks past K get the last scale."""
    block = k // FORMAT.block + tl.arange(0, PLAN.tile.block_k // FORMAT.block)[None, :]
    if not PLAN.even_k:
        block = tl.minimum(block, (PLAN.k - 1) // FORMAT.block)
    return tl.load(rows[:, None] + block.to(tl.int64) * stride)
