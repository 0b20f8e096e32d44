"""The contiguous grouped layouts: which group each row is in, and which rows are padding."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from ...arguments import (
    FLOAT_DTYPES,
    INDEX_DTYPES,
    check_device,
    check_rank,
    check_shape,
    check_tensor,
)
from .._tensors import is_readable
from ._settings import get_mk_alignment_for_contiguous_layout


def run_contiguous(
    gemm: Callable[[Tensor, Tensor], Tensor],
    a_shape: Sequence[int],
    b_shape: Sequence[int],
    d: Tensor,
    layout: Tensor,
    is_psum: bool,
    zero_padding: bool,
) -> None:
    """Writes `gemm(rows, offsets)` into those rows of `d`, and zeros into its padding rows.

    `rows` index a, in order of group, and `offsets` holds each group's end among them. The result
    must be zero past the last group.
    """
    check_rank("a", a_shape, "MK")
    check_rank("b", b_shape, "GNK")
    height, count = a_shape[0], b_shape[0]
    check_tensor("d", d, FLOAT_DTYPES)
    check_shape("d", d.shape, (height, b_shape[1]), "to match a and b")
    check_tensor("grouped_layout", layout, INDEX_DTYPES)
    check_device("grouped_layout", layout.device, "d", d.device)
    if is_psum:
        check_shape("grouped_layout", layout.shape, [count], "for the groups of b")
    else:
        check_shape("grouped_layout", layout.shape, [height], "for the rows of a")

    if not is_readable(layout):
        _run_with_fixed_shapes(gemm, d, layout.long(), count, is_psum, zero_padding)
        return
    if is_psum:
        rows, offsets, padding = _read_ends(layout.tolist(), height)
        padding = padding if zero_padding else []
    else:
        rows, offsets = _read_groups(layout, count)
        padding = [slice(None)] if len(rows) < height else []
    result = gemm(rows, offsets)
    for span in padding:
        d[span].zero_()
    d.index_copy_(0, rows, result)


def live_rows(ends: Tensor, height: int) -> Tensor:
    """Returns a mask [height] of the rows that lie within a group of a prefix-sum layout."""
    return _groups_from_ends(ends.long(), height)[0] >= 0


def _read_groups(layout: Tensor, count: int) -> tuple[Tensor, Tensor]:
    # NumPy's small operations take a third of the time of PyTorch's. It gets a copy, since a
    # tensor that it has seen can no longer be resized.
    groups = layout.to(torch.int64, copy=True).numpy()
    (rows,) = (groups != -1).nonzero()
    rows = rows[groups[rows].argsort(kind="stable")]
    keys = groups[rows]
    for group in (keys[0], keys[-1]) if len(keys) else ():
        if not 0 <= group < count:
            raise ValueError(f"grouped_layout holds {group}, but must hold -1 or 0 to {count - 1}")
    offsets = keys.searchsorted(np.arange(count), side="right")
    return torch.from_numpy(rows), torch.from_numpy(offsets)


def _read_ends(ends: list[int], height: int) -> tuple[Tensor, Tensor, list[slice]]:
    alignment = get_mk_alignment_for_contiguous_layout()
    start = previous = total = 0
    shifts, sizes, offsets, padding = [], [], [], []
    for end in ends:
        if not 0 <= end <= height:
            raise ValueError(f"grouped_layout holds {end}, outside 0 to {height}, the rows of a")
        if end < start and end != previous:  # An empty group may repeat the end before it.
            raise ValueError(
                f"grouped_layout is {ends}, but no group may end before it starts, at the "
                f"multiple of {alignment} that follows the last one's end; "
                "set_mk_alignment_for_contiguous_layout sets that multiple"
            )
        shifts.append(start - total)
        sizes.append(size := max(end - start, 0))
        offsets.append(total := total + size)
        previous, start = end, end + -end % alignment
        if size and end < start:
            padding.append(slice(end, start))
    rows = np.array(shifts, np.int64).repeat(sizes) + np.arange(total)
    return torch.from_numpy(rows), torch.from_numpy(np.array(offsets, np.int64)), padding


def _groups_from_ends(ends: Tensor, height: int) -> tuple[Tensor, Tensor]:
    """Returns each row's group or -1, and a mask of the rows before the last aligned end."""
    starts = torch.nn.functional.pad(
        ends + -ends % get_mk_alignment_for_contiguous_layout(), (1, 0)
    )
    row = torch.arange(height, device=ends.device)
    group = torch.searchsorted(ends, row, right=True)
    return group.where((group < len(ends)) & (row >= starts[group]), -1), row < starts[-1]


def _run_with_fixed_shapes(
    gemm: Callable[[Tensor, Tensor], Tensor],
    d: Tensor,
    layout: Tensor,
    count: int,
    is_psum: bool,
    zero_padding: bool,
) -> None:
    """Reads no value back, for CUDA graphs and compilers. Padding is sorted past the last group."""
    groups, written = _groups_from_ends(layout, len(d)) if is_psum else (layout, None)
    keys, rows = groups.where(groups >= 0, count).sort(stable=True)
    offsets = torch.searchsorted(keys, torch.arange(count, device=keys.device), right=True)
    result = gemm(rows, offsets)
    if written is not None:
        written = written if zero_padding else groups >= 0
        result = result.where(written[rows, None], d[rows])
    d.index_copy_(0, rows, result)
