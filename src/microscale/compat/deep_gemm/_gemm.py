"""The FP8 and FP8 by FP4 GEMMs.

In a name, the first letter after `gemm_` is for a: n is [M, K] and t is [K, M]. The second is for
b: t is [N, K] and n is [K, N]. Scales are transposed along with their data.
"""

from typing import Protocol

import torch
from torch import Tensor

from ...arguments import FLOAT_DTYPES, INDEX_DTYPES, check_shape, check_tensor
from ...ops.matmul import grouped_linear, linear, masked_linear
from .._tensors import is_readable
from ._groups import run_contiguous
from ._operands import Pair, Recipe, Tile, operands, quantized, quantized_rows, transposed, weights


class _DenseGemm(Protocol):
    def __call__(
        self,
        a: Pair,
        b: Pair,
        d: Tensor,
        c: Tensor | None = None,
        recipe: Recipe | None = None,
        recipe_a: Tile | None = None,
        recipe_b: Tile | None = None,
        compiled_dims: str = "nk",
        disable_ue8m0_cast: bool = False,
    ) -> None: ...


def _dense(form: str) -> _DenseGemm:
    def gemm(
        a: Pair,
        b: Pair,
        d: Tensor,
        c: Tensor | None = None,
        recipe: Recipe | None = None,
        recipe_a: Tile | None = None,
        recipe_b: Tile | None = None,
        compiled_dims: str = "nk",
        disable_ue8m0_cast: bool = False,
    ) -> None:
        """Computes d [M, N] = a @ b + c, with each operand transposed if its letter is t."""
        a = a if form[0] == "n" else transposed("a", a)
        b = b if form[1] == "t" else transposed("b", b)
        left, right = operands(a, b, recipe, recipe_a, recipe_b)
        check_tensor("d", d, FLOAT_DTYPES)
        if c is None:
            linear(quantized(left), weights(right), out=d)
            return
        check_tensor("c", c, (*FLOAT_DTYPES, torch.float64))
        result = linear(quantized(left), weights(right), out_dtype=torch.float32)
        for name, tensor in (("c", c), ("d", d)):
            check_shape(name, tensor.shape, result.shape, "to match a and b")
        d.copy_(result + c)

    gemm.__name__ = gemm.__qualname__ = f"fp8_fp4_gemm_{form}"
    return gemm


fp8_fp4_gemm_nt = _dense("nt")
fp8_fp4_gemm_nn = _dense("nn")
fp8_fp4_gemm_tn = _dense("tn")
fp8_fp4_gemm_tt = _dense("tt")


def m_grouped_fp8_fp4_gemm_nt_contiguous(
    a: Pair,
    b: Pair,
    d: Tensor,
    grouped_layout: Tensor,
    recipe: Recipe | None = None,
    recipe_a: Tile | None = None,
    recipe_b: Tile | None = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
    use_psum_layout: bool = False,
    expected_m_for_psum_layout: int | None = None,
    ensure_zero_padding: bool = True,
) -> None:
    """Multiplies each row of a [M, K] by its group's matrix in b [G, N, K], into d [M, N].

    `grouped_layout` is each row's group, or -1 for padding, which is zero in d. With
    `use_psum_layout` it is each group's end row, and the next group starts at the next multiple of
    the alignment. The rows up to that multiple are zero unless `ensure_zero_padding` is False, and
    those after the last one are untouched.
    """
    left, right = operands(a, b, recipe, recipe_a, recipe_b)

    def gemm(rows: Tensor, offsets: Tensor) -> Tensor:
        return grouped_linear(
            quantized_rows(left, rows), weights(right), offsets, out_dtype=d.dtype
        )

    # DeepGEMM has the last two arguments the other way round, so either may be the flag.
    zero_padding = ensure_zero_padding is not False and expected_m_for_psum_layout is not False
    run_contiguous(gemm, left.shape, right.shape, d, grouped_layout, use_psum_layout, zero_padding)


def m_grouped_fp8_fp4_gemm_nn_contiguous(
    a: Pair,
    b: Pair,
    d: Tensor,
    grouped_layout: Tensor,
    recipe: Recipe | None = None,
    recipe_a: Tile | None = None,
    recipe_b: Tile | None = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
    use_psum_layout: bool = False,
    ensure_zero_padding: bool = True,
) -> None:
    """Runs the contiguous grouped GEMM with b as [G, K, N]."""
    m_grouped_fp8_fp4_gemm_nt_contiguous(
        *(a, transposed("b", b), d, grouped_layout, recipe, recipe_a, recipe_b),
        use_psum_layout=use_psum_layout,
        ensure_zero_padding=ensure_zero_padding,
    )


def m_grouped_fp8_fp4_gemm_nt_masked(
    a: Pair,
    b: Pair,
    d: Tensor,
    masked_m: Tensor,
    expected_m: int,
    recipe: Recipe | None = None,
    recipe_a: Tile | None = None,
    recipe_b: Tile | None = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
) -> None:
    """Multiplies a [G, M, K] by b [G, N, K]. Only the first masked_m[g] rows of d[g] change."""
    left, right = operands(a, b, recipe, recipe_a, recipe_b)
    check_tensor("d", d, FLOAT_DTYPES)
    check_tensor("masked_m", masked_m, INDEX_DTYPES)
    # A decode step fills a few rows of a buffer that is sized for the worst case.
    used = max([0, *masked_m.tolist()]) if masked_m.ndim == 1 and is_readable(masked_m) else None
    masked_linear(quantized(left, padded=True, used=used), weights(right), masked_m, out=d)


def fp8_fp4_gemm_nt_sm90_fused_wgmma(
    a: Pair,
    b: Pair,
    d: Tensor,
    c: Tensor | None = None,
    gran_k: int | None = None,
    compiled_dims: str = "nk",
) -> None:
    """Runs the dense GEMM. a and b have one scale per `gran_k` columns."""
    fp8_fp4_gemm_nt(a, b, d, c, None, _row_tile(gran_k), _row_tile(gran_k))


def m_grouped_fp8_fp4_gemm_nt_contiguous_sm90_fused_wgmma(
    a: Pair,
    b: Pair,
    d: Tensor,
    grouped_layout: Tensor,
    gran_k: int | None = None,
    compiled_dims: str = "nk",
    use_psum_layout: bool = False,
    expected_m_for_psum_layout: int | None = None,
    gran_k_a: int | None = None,
    gran_k_b: int | None = None,
    *,
    block_m_override: int | None = None,
    block_n_override: int | None = None,
    decode_stub: bool = False,
) -> None:
    """Runs the contiguous grouped GEMM. b has one scale per `gran_k_b` (or `gran_k`) columns."""
    tiles = _row_tile(gran_k_a), _row_tile(gran_k_b or gran_k)
    m_grouped_fp8_fp4_gemm_nt_contiguous(
        a, b, d, grouped_layout, None, *tiles, use_psum_layout=use_psum_layout
    )


def m_grouped_fp8_fp4_gemm_nt_masked_sm90_fused_wgmma(
    a: Pair,
    b: Pair,
    d: Tensor,
    masked_m: Tensor,
    expected_m: int,
    gran_k: int | None = None,
    gran_k_a: int | None = None,
    gran_k_b: int | None = None,
    compiled_dims: str = "nk",
    masked_m_max_hint: int | None = None,
    active_groups_hint: int | None = None,
    *,
    block_m_override: int | None = None,
    block_n_override: int | None = None,
    decode_stub: bool = False,
    b_is_int4_sym: bool = False,
) -> None:
    """Runs the masked grouped GEMM. b has one scale per `gran_k_b` (or `gran_k`) columns."""
    if b_is_int4_sym:
        raise NotImplementedError("b_is_int4_sym is set, but this GEMM reads 4-bit data as E2M1")
    tiles = _row_tile(gran_k_a), _row_tile(gran_k_b or gran_k)
    m_grouped_fp8_fp4_gemm_nt_masked(a, b, d, masked_m, expected_m, None, *tiles)


def _row_tile(columns: int | None) -> Tile | None:
    return None if columns is None else (1, columns)
