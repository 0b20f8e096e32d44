"""RMS norm, fused with the residual add before it and the rounding after it."""

import triton
import triton.language as tl

from .numbers import load_floats, store_floats
from .views import load_view


@triton.jit
def inverse_rms(x: tl.tensor, SIZE: tl.constexpr, EPSILON: tl.constexpr) -> tl.tensor:
    """Takes rows that are padded with zeros beyond SIZE columns."""
    return 1 / tl.sqrt_rn(tl.sum(x * x, 1, keep_dims=True) / SIZE + EPSILON)


@triton.jit
def norm_kernel(
    x: tl.tensor,
    y: tl.tensor,
    weight: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    rounded: tl.tensor,
    alpha: tl.tensor,
    X: tl.constexpr,
    Y: tl.constexpr,
    SIZE: tl.constexpr,
    EPSILON: tl.constexpr,
    OFFSET: tl.constexpr,
    RUNS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program normalizes RUNS runs of SIZE columns in one row.

    With `y`, the input is x + alpha * y, which `residual` receives. `rounded` receives the result
    again, in its own type. These and `weight` may be None.
    """
    row, within = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)[None, :]
    run = tl.program_id(1) * RUNS + tl.arange(0, RUNS)[:, None]
    column, mask = run * SIZE + within, (run < X.width // SIZE) & (within < SIZE)
    values, at = load_view(x, row, column, mask, X), row * X.width + column
    if y is not None:
        values += alpha * load_view(y, row, column, mask, Y)
        tl.store(residual + at, values, mask)
    values *= inverse_rms(values, SIZE, EPSILON)
    if weight is not None:
        values *= load_floats(weight + within, within < SIZE) + OFFSET
    store_floats(out + at, values, mask)
    if rounded is not None:
        store_floats(rounded + at, values, mask)
