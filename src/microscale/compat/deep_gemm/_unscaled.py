"""The GEMMs whose operands have no scales. They run on PyTorch's matmul."""

import itertools
from typing import Protocol

import torch
from torch import Tensor

from ...arguments import FLOAT_DTYPES, INDEX_DTYPES, check_rank, check_shape, check_tensor
from ...ops.checks import check_range
from ._groups import run_contiguous

_DTYPES = (*FLOAT_DTYPES, torch.float8_e4m3fn)


class _DenseGemm(Protocol):
    def __call__(
        self, a: Tensor, b: Tensor, d: Tensor, c: Tensor | None = None, compiled_dims: str = "nk"
    ) -> None: ...


def _dense(form: str) -> _DenseGemm:
    def gemm(
        a: Tensor, b: Tensor, d: Tensor, c: Tensor | None = None, compiled_dims: str = "nk"
    ) -> None:
        """Computes d [M, N] = a @ b + c, with each operand transposed if its letter is t."""
        _check(a, b, d, "MK", "NK")
        a, b = a if form[0] == "n" else a.mT, b if form[1] == "t" else b.mT
        result = _matmul(a, b, d.dtype if c is None else torch.float32)
        check_shape("d", d.shape, result.shape, "to match a and b")
        if c is not None:
            check_shape("c", c.shape, result.shape, "to match a and b")
            result = result + c
        d.copy_(result)

    gemm.__name__ = gemm.__qualname__ = f"bf16_gemm_{form}"
    return gemm


bf16_gemm_nt = _dense("nt")
bf16_gemm_nn = _dense("nn")
bf16_gemm_tn = _dense("tn")
bf16_gemm_tt = _dense("tt")


def m_grouped_bf16_gemm_nt_contiguous(
    a: Tensor,
    b: Tensor,
    d: Tensor,
    grouped_layout: Tensor,
    compiled_dims: str = "nk",
    use_psum_layout: bool = False,
    ensure_zero_padding: bool = True,
    expected_m_for_psum_layout: int | None = None,
) -> None:
    """Multiplies a [M, K] by b [G, N, K], in the FP8 GEMM's layouts. A GPU is synchronized."""
    _check(a, b, d, "MK", "GNK")

    def gemm(rows: Tensor, offsets: Tensor) -> Tensor:
        result = d.new_zeros(len(rows), d.shape[1])
        for group, (first, end) in enumerate(itertools.pairwise([0, *offsets.tolist()])):
            result[first:end] = _matmul(a[rows[first:end]], b[group], d.dtype)
        return result

    run_contiguous(gemm, a.shape, b.shape, d, grouped_layout, use_psum_layout, ensure_zero_padding)


def m_grouped_bf16_gemm_nn_contiguous(
    a: Tensor,
    b: Tensor,
    d: Tensor,
    grouped_layout: Tensor,
    compiled_dims: str = "nk",
    use_psum_layout: bool = False,
    ensure_zero_padding: bool = True,
) -> None:
    """Runs the contiguous grouped GEMM with b as [G, K, N]."""
    _check(a, b, d, "MK", "GKN")
    m_grouped_bf16_gemm_nt_contiguous(
        a, b.mT, d, grouped_layout, compiled_dims, use_psum_layout, ensure_zero_padding
    )


def m_grouped_bf16_gemm_nt_masked(
    a: Tensor, b: Tensor, d: Tensor, masked_m: Tensor, expected_m: int, compiled_dims: str = "nk"
) -> None:
    """Multiplies a [G, M, K] by b [G, N, K] into d[g, :masked_m[g]]. A GPU is synchronized."""
    _check(a, b, d, "GMK", "GNK")
    check_shape("a", a.shape, (len(b), *a.shape[1:]), "for the groups of b")
    check_shape("d", d.shape, (*a.shape[:2], b.shape[1]), "to match a and b")
    check_tensor("masked_m", masked_m, INDEX_DTYPES)
    check_shape("masked_m", masked_m.shape, [len(b)], "for the groups of b")
    check_range("masked_m", counts := masked_m.cpu(), 0, a.shape[1], "the capacity of a group")
    for group, count in enumerate(counts.tolist()):
        d[group, :count] = _matmul(a[group, :count], b[group], d.dtype)


def _check(a: Tensor, b: Tensor, d: Tensor, a_axes: str, b_axes: str) -> None:
    check_tensor("a", a, _DTYPES)
    check_tensor("b", b, (a.dtype,))
    check_tensor("d", d, FLOAT_DTYPES)
    check_rank("a", a.shape, a_axes)
    check_rank("b", b.shape, b_axes)


def _matmul(a: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns a @ b.T, rounded to nothing narrower than `dtype`."""
    if a.shape[1] != b.shape[1]:
        raise ValueError(f"K is {a.shape[1]} in a, but {b.shape[1]} in b")
    with torch.autocast(a.device.type, enabled=False):
        return a @ b.mT if a.dtype == dtype else a.float() @ b.float().mT
