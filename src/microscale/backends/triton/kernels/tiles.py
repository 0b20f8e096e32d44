"""Loading a step of an operand. `rows` points to each row; whatever lies past K comes as zero."""

import triton
import triton.language as tl


@triton.jit
def load_bytes(
    rows: tl.tensor,
    first: tl.tensor,
    COUNT: tl.constexpr,
    END: tl.constexpr,
    WHOLE_STEPS: tl.constexpr,
) -> tl.tensor:
    at = first + tl.arange(0, COUNT)[None, :]
    return tl.load(rows[:, None] + at) if WHOLE_STEPS else tl.load(rows[:, None] + at, at < END, 0)


@triton.jit
def load_packed(
    rows: tl.tensor, k: tl.tensor, COUNT: tl.constexpr, FORMAT: tl.constexpr, PLAN: tl.constexpr
) -> tl.tensor:
    """The bytes of COUNT 4-bit or 8-bit codes, or of the low nibbles of 6-bit ones in halves.

    Nibbles come to the end of their block: their padding may hold anything, but it is finite.
    """
    if FORMAT.element.bits == 8:
        packed = load_bytes(rows, k, COUNT, PLAN.depth, PLAN.whole_steps)
    else:
        END: tl.constexpr = (PLAN.depth + FORMAT.block - 1) // FORMAT.block * FORMAT.block // 2
        packed = load_bytes(
            rows, tl.multiple_of(k // 2, COUNT // 2), COUNT // 2, END, PLAN.whole_steps
        )
    return packed


@triton.jit
def load_scale(
    rows: tl.tensor, stride: tl.tensor, k: tl.tensor, FORMAT: tl.constexpr, PLAN: tl.constexpr
) -> tl.tensor:
    """Each row's stored scale for column k. Past the end that is the last one, again."""
    if not PLAN.whole_steps:
        k = tl.minimum(k, PLAN.depth - 1)
    return tl.load(rows + (k.to(tl.uint32) // FORMAT.block).to(tl.int64) * stride)


@triton.jit
def load_scales(
    rows: tl.tensor, stride: tl.tensor, k: tl.tensor, FORMAT: tl.constexpr, PLAN: tl.constexpr
) -> tl.tensor:
    """The same for each block of a step: [rows, blocks]."""
    block = k // FORMAT.block + tl.arange(0, PLAN.tile.step // FORMAT.block)[None, :]
    if not PLAN.whole_steps:
        block = tl.minimum(block, (PLAN.depth - 1) // FORMAT.block)
    return tl.load(rows[:, None] + block.to(tl.int64) * stride)
