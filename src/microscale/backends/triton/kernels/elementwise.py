"""The engine's elementwise primitives, and the copy that gathers or rounds a value."""

import triton
import triton.language as tl

from .gates import apply_gate
from .numbers import store_floats
from .views import load_view


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    """Near zero 1 - exp cancels, so Taylor's series takes over, with an error under 2^-24."""
    decay, square = tl.exp(-2 * tl.abs(x)), x * x
    far = (1 - decay) / (1 + decay)
    series = -1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835)))
    return tl.where(tl.abs(x) < 0.3, x + x * square * series, tl.where(x < 0, -far, far))


@triton.jit
def elementwise_kernel(
    x: tl.tensor,
    y: tl.tensor,
    out: tl.tensor,
    number: tl.tensor,
    X: tl.constexpr,
    Y: tl.constexpr,
    OPERATION: tl.constexpr,
    GATE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """`y` is None, or a second operand. With a width of 1, it serves every column."""
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask = column < X.width
    values = load_view(x, row, column, mask, X)
    others = values
    if y is not None:
        others = load_view(y, row, column if Y.width > 1 else column * 0, mask, Y)
    if OPERATION == "add":
        values += number * others
    elif OPERATION == "scale":
        values *= number
        if y is not None:
            values *= others
    elif OPERATION == "clamp":  # Unlike minimum and maximum, this keeps a NaN.
        values = tl.where(values > number, number, tl.where(values < -number, -number, values))
    elif OPERATION == "soft_clamp":
        values = number * _tanh(values / number)
    elif OPERATION == "sigmoid_gate":
        values /= 1 + tl.exp(-others)
    elif OPERATION == "activate":
        values = apply_gate(values, others, GATE)
    else:
        tl.static_assert(OPERATION == "copy")
    store_floats(out + row * X.width + column, values, mask)


@triton.jit
def join_kernel(
    x: tl.tensor,
    y: tl.tensor,
    out: tl.tensor,
    X: tl.constexpr,
    Y: tl.constexpr,
    GROUPS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    WIDTH: tl.constexpr = X.width + Y.width
    X_PART: tl.constexpr = X.width // GROUPS
    Y_PART: tl.constexpr = Y.width // GROUPS
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    group, within = column // (X_PART + Y_PART), column % (X_PART + Y_PART)
    mask, is_x = column < WIDTH, within < X_PART
    left = load_view(x, row, group * X_PART + within, mask & is_x, X)
    right = load_view(y, row, group * Y_PART + within - X_PART, mask & (within >= X_PART), Y)
    store_floats(out + row * WIDTH + column, tl.where(is_x, left, right), mask)
