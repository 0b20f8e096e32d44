"""Reads the engine's values where they lie, so that a slice of columns costs no copy."""

from typing import NamedTuple

import triton
import triton.language as tl

from .numbers import load_floats


class View(NamedTuple):
    """A value's place in a buffer: each row has `width` columns, in runs of `length`."""

    width: int
    row_stride: int
    start: int
    length: int
    run_stride: int


@triton.jit
def load_view(
    buffer: tl.tensor, row: tl.tensor, column: tl.tensor, mask: tl.tensor, VIEW: tl.constexpr
) -> tl.tensor:
    """Returns float32 from a buffer of any float type. `row` is int64."""
    if VIEW.length != VIEW.width:
        column = column // VIEW.length * VIEW.run_stride + column % VIEW.length
    return load_floats(buffer + row * VIEW.row_stride + VIEW.start + column, mask)
