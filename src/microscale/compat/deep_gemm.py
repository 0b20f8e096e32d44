"""DeepGEMM's FP8 and FP8 by FP4 GEMMs, and its cast helpers.

`a` and `b` are (data, scales) pairs, and `d = a @ b.T` is written in place. Data is
float8_e4m3fn, or int8 for FP4; scales are float32 multipliers, or E8M0 bytes as uint8. No alignment
is needed. Arguments that only tune DeepGEMM's kernels are accepted and have no effect; scales are
used as they are given, and never rounded to powers of two.
"""

import torch
from torch import Tensor

from ..arguments import INDEX_DTYPES, check_rank, check_shape, check_tensor
from ..formats import E2M1, E4M3, FORMATS, Element
from ..numerics.scales import as_e8m0, scale_values
from ..ops.checks import check_range
from ..ops.codec import quantize
from ..ops.matmul import grouped_linear, linear, masked_linear
from ..tensor import QuantizedTensor

__all__ = [
    "calc_diff",
    "fp8_fp4_gemm_nt",
    "fp8_gemm_nt",
    "get_mk_alignment_for_contiguous_layout",
    "m_grouped_fp8_fp4_gemm_nt_contiguous",
    "m_grouped_fp8_fp4_gemm_nt_contiguous_sm90_fused_wgmma",
    "m_grouped_fp8_fp4_gemm_nt_masked",
    "m_grouped_fp8_fp4_gemm_nt_masked_sm90_fused_wgmma",
    "m_grouped_fp8_gemm_nt_contiguous",
    "m_grouped_fp8_gemm_nt_masked",
    "per_block_cast_to_fp8",
    "per_token_cast_to_fp4",
    "per_token_cast_to_fp8",
]

_Pair = tuple[Tensor, Tensor]
_Tile = tuple[int, int]  # How many rows and columns share one scale.


def get_mk_alignment_for_contiguous_layout() -> int:
    """Returns the row alignment of each group's start when `use_psum_layout` is set."""
    return 128


def fp8_fp4_gemm_nt(
    a: _Pair,
    b: _Pair,
    d: Tensor,
    c: Tensor | None = None,
    recipe: tuple[int, int, int] | None = None,
    recipe_a: _Tile | None = None,
    recipe_b: _Tile | None = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
) -> None:
    """Computes d [M, N] = a [M, K] @ b [N, K].T + c."""
    x, w = _operands(a, b, recipe, recipe_a, recipe_b, padded=False)
    if c is None:
        linear(x, w, out=d)
        return
    result = linear(x, w, out_dtype=torch.float32)
    for name, tensor in (("c", c), ("d", d)):
        check_shape(name, tensor.shape, result.shape, "to match a @ b.T")
    d.copy_(result + c)


def m_grouped_fp8_fp4_gemm_nt_contiguous(
    a: _Pair,
    b: _Pair,
    d: Tensor,
    grouped_layout: Tensor,
    recipe: tuple[int, int, int] | None = None,
    recipe_a: _Tile | None = None,
    recipe_b: _Tile | None = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
    use_psum_layout: bool = False,
    expected_m_for_psum_layout: int | None = None,
) -> None:
    """Multiplies each row of a [M, K] by its group's matrix in b [G, N, K], into d [M, N].

    `grouped_layout` is each row's group, or -1 for padding. With `use_psum_layout` it is each
    group's end row, and the next group starts at the following multiple of 128. Padding rows of
    d are left untouched.
    """
    x, w = _operands(a, b, recipe, recipe_a, recipe_b, padded=True)
    check_rank("a", x.shape, "MK")
    check_rank("b", w.shape, "GNK")
    check_shape("d", d.shape, (len(x), w.shape[1]), "to match a and b")
    check_tensor("grouped_layout", grouped_layout, INDEX_DTYPES)
    if use_psum_layout:
        check_shape("grouped_layout", grouped_layout.shape, [len(w)], "for the groups of b")
        groups = _groups_from_ends(grouped_layout.long(), len(x))
    else:
        check_shape("grouped_layout", grouped_layout.shape, [len(x)], "for the rows of a")
        check_range("grouped_layout", grouped_layout, -1, len(w) - 1, "padding to the last group")
        groups = grouped_layout.long()

    # Sort padding past the last group, where the GEMM skips it. Shapes stay fixed for CUDA graphs.
    keys, order = groups.where(groups >= 0, len(w)).sort(stable=True)
    offsets = torch.searchsorted(keys, torch.arange(len(w), device=keys.device), right=True)
    d[order] = grouped_linear(x[order], w, offsets, out=d[order])


def m_grouped_fp8_fp4_gemm_nt_masked(
    a: _Pair,
    b: _Pair,
    d: Tensor,
    masked_m: Tensor,
    expected_m: int,
    recipe: tuple[int, int, int] | None = None,
    recipe_a: _Tile | None = None,
    recipe_b: _Tile | None = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
) -> None:
    """Multiplies a [G, M, K] by b [G, N, K]. Only the first masked_m[g] rows of d[g] change."""
    masked_linear(*_operands(a, b, recipe, recipe_a, recipe_b, padded=True), masked_m, out=d)


def m_grouped_fp8_fp4_gemm_nt_contiguous_sm90_fused_wgmma(
    a: _Pair,
    b: _Pair,
    d: Tensor,
    grouped_layout: Tensor,
    gran_k: int | None = None,
    compiled_dims: str = "nk",
    use_psum_layout: bool = False,
    expected_m_for_psum_layout: int | None = None,
    gran_k_a: int | None = None,
    gran_k_b: int | None = None,
) -> None:
    """Runs the contiguous grouped GEMM. b has one scale per `gran_k_b` (or `gran_k`) columns."""
    tiles = _row_tile(gran_k_a), _row_tile(gran_k_b or gran_k)
    m_grouped_fp8_fp4_gemm_nt_contiguous(
        a, b, d, grouped_layout, None, *tiles, use_psum_layout=use_psum_layout
    )


def m_grouped_fp8_fp4_gemm_nt_masked_sm90_fused_wgmma(
    a: _Pair,
    b: _Pair,
    d: Tensor,
    masked_m: Tensor,
    expected_m: int,
    gran_k: int | None = None,
    gran_k_a: int | None = None,
    gran_k_b: int | None = None,
    compiled_dims: str = "nk",
    masked_m_max_hint: int | None = None,
    active_groups_hint: int | None = None,
) -> None:
    """Runs the masked grouped GEMM. b has one scale per `gran_k_b` (or `gran_k`) columns."""
    tiles = _row_tile(gran_k_a), _row_tile(gran_k_b or gran_k)
    m_grouped_fp8_fp4_gemm_nt_masked(a, b, d, masked_m, expected_m, None, *tiles)


# The FP8 GEMMs are aliases, because the dtype of b's data already says whether it is FP8 or FP4.
fp8_gemm_nt = fp8_fp4_gemm_nt
m_grouped_fp8_gemm_nt_contiguous = m_grouped_fp8_fp4_gemm_nt_contiguous
m_grouped_fp8_gemm_nt_masked = m_grouped_fp8_fp4_gemm_nt_masked


def per_token_cast_to_fp8(x: Tensor, use_ue8m0: bool, gran_k: int = 128) -> _Pair:
    """Returns float8_e4m3fn data [..., K] and float32 scales [..., ceil(K / gran_k)]."""
    return _cast(x, E4M3, (1, gran_k), use_ue8m0)


def per_block_cast_to_fp8(x: Tensor, use_ue8m0: bool, gran_k: int = 128) -> _Pair:
    """Returns float8_e4m3fn [..., N, K] and float32 scales [..., ceil(N / 128), ceil(K / 128)]."""
    return _cast(x, E4M3, (gran_k, gran_k), use_ue8m0)


def per_token_cast_to_fp4(x: Tensor, use_ue8m0: bool, gran_k: int = 128) -> _Pair:
    """Returns int8 [..., K / 2], low nibble first, and float32 scales [..., ceil(K / gran_k)]."""
    return _cast(x, E2M1, (1, gran_k), use_ue8m0)


def calc_diff(x: Tensor, y: Tensor) -> float:
    """Returns DeepGEMM's error measure, 1 - 2 sum(xy) / sum(x^2 + y^2), in float64."""
    x, y = x.double(), y.double()
    total = (x * x + y * y).sum().item()
    return 1 - 2 * (x * y).sum().item() / total if total else 0.0


# FP8 in groups of 32 is MXFP8, so its scales must be powers of two.
_FORMATS = {
    (E4M3, (1, 128)): "fp8_g128",
    (E4M3, (128, 128)): "fp8_b128",
    (E4M3, (1, 32)): "mxfp8_e4m3",
    (E2M1, (1, 128)): "fp4_g128",
    (E2M1, (1, 32)): "fp4_g32",
}
_ELEMENTS = {
    torch.float8_e4m3fn: E4M3,
    torch.int8: E2M1,
    torch.uint8: E2M1,
    torch.float4_e2m1fn_x2: E2M1,
}


def _row_tile(columns: int | None) -> _Tile | None:
    return None if columns is None else (1, columns)


def _tiles(element: Element) -> list[_Tile]:
    return [tile for known, tile in _FORMATS if known == element]


def _format(element: Element, tile: _Tile) -> str:
    if (element, tile) not in _FORMATS:
        raise ValueError(
            f"FP{element.bits} scales cover {tile}, but must cover one of {_tiles(element)}"
        )
    return _FORMATS[element, tile]


def _cast(x: Tensor, element: Element, tile: _Tile, use_ue8m0: bool) -> _Pair:
    format = _format(element, tile)
    if FORMATS[format].scale == "e8m0" and not use_ue8m0:
        raise ValueError("FP8 in groups of 32 needs use_ue8m0=True")
    q = quantize(x, format, "rceil" if use_ue8m0 else None)
    data = q.codes[..., : (x.shape[-1] * element.bits + 7) // 8].contiguous()
    data = data.view(torch.float8_e4m3fn if element == E4M3 else torch.int8)
    return data, scale_values(q.scales, FORMATS[format])


def _operands(
    a: _Pair,
    b: _Pair,
    recipe: tuple[int, int, int] | None,
    tile_a: _Tile | None,
    tile_b: _Tile | None,
    padded: bool,
) -> tuple[QuantizedTensor, QuantizedTensor]:
    if recipe is not None:
        if tile_a or tile_b:
            raise ValueError("give either recipe, or recipe_a and recipe_b")
        tile_a, tile_b = (recipe[0], recipe[2]), (recipe[1], recipe[2])
    return _wrap("a", a, tile_a, padded), _wrap("b", b, tile_b)


def _wrap(name: str, pair: _Pair, tile: _Tile | None, padded: bool = False) -> QuantizedTensor:
    """Wraps (data, scales) as a tensor. Without `tile`, the scales' shape decides the format."""
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise TypeError(f"{name} is a {type(pair).__name__}, but must be a (data, scales) pair")
    data, scales = pair
    check_tensor(f"{name}'s data", data, tuple(_ELEMENTS))
    check_tensor(f"{name}'s scales", scales, (torch.float32, torch.uint8))
    if scales.dtype == torch.uint8:
        scales = scale_values(scales, FORMATS["mxfp4"])
    element = _ELEMENTS[data.dtype]
    if data.ndim < 2:
        raise ValueError(f"{name}'s data has shape {list(data.shape)}, but must be [..., rows, K]")
    shape = (*data.shape[:-1], data.shape[-1] * 8 // element.bits)

    tiles = [(tile[0], tile[1])] if tile else _tiles(element)
    formats = [FORMATS[_format(element, candidate)] for candidate in tiles]
    for format in formats:
        if format.scales_shape(shape) == scales.shape:
            break
    else:
        choices = " or ".join(str(list(format.scales_shape(shape))) for format in formats)
        raise ValueError(f"{name}'s scales have shape {list(scales.shape)}, but must be {choices}")
    if format.scale == "e8m0":
        scales, kept = as_e8m0(scales)
        # Padded or GPU operands skip this check; a scale that is no power of two then gives NaN.
        if scales.is_cpu and not padded and not kept.all():
            raise ValueError(f"{name}'s scales must be powers of two, for FP8 in groups of 32")
    return QuantizedTensor(format.name, data.view(torch.uint8), scales, shape)


def _groups_from_ends(ends: Tensor, rows: int) -> Tensor:
    alignment = get_mk_alignment_for_contiguous_layout()
    starts = torch.nn.functional.pad((ends + alignment - 1) // alignment * alignment, (1, 0))
    check_range("grouped_layout", ends, 0, rows, "the rows of a")
    if ends.is_cpu and ((ends[1:] < starts[1:-1]) & (ends[1:] != ends[:-1])).any():
        raise ValueError(
            f"grouped_layout is {ends.tolist()}, but no group may end before it starts, at the "
            f"multiple of {alignment} that follows the last one's end"
        )
    row = torch.arange(rows, device=ends.device)
    group = torch.searchsorted(ends, row, right=True)
    return group.where((group < len(ends)) & (row >= starts[group]), -1)
