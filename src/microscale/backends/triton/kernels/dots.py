"""Dots of float32 activations with stored floats. None of them rounds to TF32.

Against 16-bit floats, an activation is split into terms of that type for the tensor cores. The
interpreter cannot compute in bfloat16, so there each term and operand is widened to float32.
"""

import triton
import triton.language as tl

from .numbers import INTERPRETED, as_float, bfloat16_bits, load_floats


@triton.jit
def load_operand(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return load_floats(pointers, mask) if INTERPRETED else tl.load(pointers, mask, 0.0)


@triton.jit
def split_term(x: tl.tensor, like: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Rounds x to the type that `like` points to. Also returns the exact float32 remainder."""
    if INTERPRETED and like.dtype.element_ty == tl.bfloat16:
        term = as_float(bfloat16_bits(x).to(tl.int32) << 16)
    elif INTERPRETED:
        term = x.to(like.dtype.element_ty).to(tl.float32)
    else:
        term = x.to(like.dtype.element_ty)
    return term, x - term.to(tl.float32)


@triton.jit
def dot_terms(
    x: tl.tensor, operand: tl.tensor, sums: tl.tensor, like: tl.tensor, TERMS: tl.constexpr
) -> tl.tensor:
    """Adds x · operand to `sums`. `like` points to the operand's type."""
    for _ in tl.static_range(TERMS):
        term, x = split_term(x, like)
        if term.dtype == tl.float32:
            sums = tl.dot(term, operand, sums, input_precision="ieee")
        else:
            sums = tl.dot(term, operand, sums)
    return sums
