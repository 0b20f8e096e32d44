"""The layouts in which DeepGEMM's kernels read scales. The GEMMs here take these and any other.

"MN-major" scales are column-major, and "TMA-aligned" ones start each column at a multiple of 16
bytes.
"""

import torch
from torch import Tensor

from ....arguments import INDEX_DTYPES, check_shape, check_tensor
from ....numerics.scales import to_words
from .. import _refused, _scales
from .._groups import live_rows
from .._settings import (
    get_mk_alignment_for_contiguous_layout,
    get_theoretical_mk_alignment_for_contiguous_layout,
    packs_scales,
    set_mk_alignment_for_contiguous_layout,
)
from .math import align, ceil_div

__all__ = [
    "get_k_alignment_for_contiguous_layout",
    "get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor",
    "get_m_alignment_for_contiguous_layout",
    "get_mk_alignment_for_contiguous_layout",
    "get_mn_major_tma_aligned_packed_ue8m0_tensor",
    "get_mn_major_tma_aligned_tensor",
    "get_theoretical_mk_alignment_for_contiguous_layout",
    "get_tma_aligned_size",
    "set_mk_alignment_for_contiguous_layout",
    "transform_sf_into_required_layout",
]

_TMA_BYTES = 16

get_m_alignment_for_contiguous_layout = get_mk_alignment_for_contiguous_layout
get_k_alignment_for_contiguous_layout = get_mk_alignment_for_contiguous_layout
get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor = _refused.for_weight_gradients(
    "get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor"
)


def get_tma_aligned_size(x: int, element_size: int) -> int:
    """Rounds a number of elements up to a multiple of 16 bytes."""
    if element_size < 1 or _TMA_BYTES % element_size:
        raise ValueError(f"element_size is {element_size}, but must divide {_TMA_BYTES}")
    return align(x, _TMA_BYTES // element_size)


def get_mn_major_tma_aligned_tensor(sf: Tensor) -> Tensor:
    """Returns float32 scales [MN, S] or [G, MN, S] in that layout, copied only if need be."""
    _check(sf)
    return _column_major(sf)


def get_mn_major_tma_aligned_packed_ue8m0_tensor(
    sf: Tensor, psum_layout: Tensor | None = None
) -> Tensor:
    """Returns float32 powers of two as int32 [..., MN, ceil(S / 4)] in that layout.

    Rows outside the groups of `psum_layout` may hold anything, and become zero.
    """
    _check(sf)
    if psum_layout is not None:
        check_tensor("psum_layout", psum_layout, INDEX_DTYPES)
        sf = sf.where(live_rows(psum_layout, sf.shape[-2])[:, None], 0)
    return _column_major(to_words(_scales.to_bytes(sf, "the scales"), 0))


def transform_sf_into_required_layout(
    sf: Tensor,
    mn: int,
    k: int,
    recipe: tuple[int, int, int] | tuple[int, int],
    num_groups: int | None = None,
    is_sfa: bool | None = None,
    disable_ue8m0_cast: bool = False,
    psum_layout: Tensor | None = None,
) -> Tensor:
    """Returns the scales of an operand [mn, k] as DeepGEMM would on this device.

    They are packed for each row on Blackwell, and for groups of 32, which only Blackwell has. Other
    scales stay float32, as do all under `disable_ue8m0_cast`.
    """
    if len(recipe) != (2 if is_sfa is None else 3):
        raise ValueError(
            f"recipe is {recipe}, but must be (rows, columns), or with is_sfa, "
            "(a's rows, b's rows, columns)"
        )
    rows, columns = recipe[0 if is_sfa else -2], recipe[-1]
    if rows < 1 or columns not in (32, 128):
        raise ValueError(f"recipe is {recipe}, but a scale must cover 32 or 128 columns")
    check_tensor("sf", sf, (torch.float32, torch.int32))
    is_packed = sf.dtype == torch.int32
    last = (
        (mn, ceil_div(k, 4 * columns)) if is_packed else (ceil_div(mn, rows), ceil_div(k, columns))
    )
    stack = () if num_groups is None else (num_groups,)
    check_shape("sf", sf.shape, (*stack, *last), f"for mn={mn}, k={k} and the recipe {recipe}")
    if not (is_packed or disable_ue8m0_cast) and (columns == 32 or packs_scales()):
        by_rows = _scales.repeat_rows(sf, rows, mn)
        return get_mn_major_tma_aligned_packed_ue8m0_tensor(by_rows, psum_layout)
    return _column_major(sf) if is_packed or rows == 1 else sf


def _check(sf: Tensor) -> None:
    check_tensor("sf", sf, (torch.float32,))
    if sf.ndim not in (2, 3):
        raise ValueError(f"sf has shape {list(sf.shape)}, but must be [MN, S] or [G, MN, S]")


def _column_major(scales: Tensor) -> Tensor:
    column = get_tma_aligned_size(scales.shape[-2], scales.element_size())
    strides = (column * scales.shape[-1], 1, column)[-scales.ndim :]
    if scales.stride() == strides:
        return scales
    return scales.new_empty_strided(scales.shape, strides).copy_(scales)
