"""DeepGEMM's GEMMs, casts and scale layouts, as docs/compat.md describes them.

`a` and `b` are (data, scales) pairs, and `d` is written in place. No alignment is needed. Arguments
that only tune DeepGEMM's kernels are accepted and have no effect. Scales are used as they are
given, and never rounded to powers of two.
"""

from typing import TYPE_CHECKING

from . import _refused, testing, utils
from ._gemm import (
    fp8_fp4_gemm_nn,
    fp8_fp4_gemm_nt,
    fp8_fp4_gemm_nt_sm90_fused_wgmma,
    fp8_fp4_gemm_tn,
    fp8_fp4_gemm_tt,
    m_grouped_fp8_fp4_gemm_nn_contiguous,
    m_grouped_fp8_fp4_gemm_nt_contiguous,
    m_grouped_fp8_fp4_gemm_nt_contiguous_sm90_fused_wgmma,
    m_grouped_fp8_fp4_gemm_nt_masked,
    m_grouped_fp8_fp4_gemm_nt_masked_sm90_fused_wgmma,
)
from ._settings import (
    get_num_sms,
    get_pdl,
    get_tc_util,
    set_block_size_multiple_of,
    set_ignore_compile_dims,
    set_num_sms,
    set_pdl,
    set_tc_util,
)
from ._unscaled import (
    bf16_gemm_nn,
    bf16_gemm_nt,
    bf16_gemm_tn,
    bf16_gemm_tt,
    m_grouped_bf16_gemm_nn_contiguous,
    m_grouped_bf16_gemm_nt_contiguous,
    m_grouped_bf16_gemm_nt_masked,
)
from .testing import calc_diff
from .utils import *  # noqa: F403

__all__ = [
    "bf16_gemm_nn",
    "bf16_gemm_nt",
    "bf16_gemm_tn",
    "bf16_gemm_tt",
    "bf16_m_grouped_gemm_nt_masked",
    "calc_diff",
    "cublaslt_gemm_nn",
    "cublaslt_gemm_nt",
    "cublaslt_gemm_tn",
    "cublaslt_gemm_tt",
    "fp8_fp4_gemm_nn",
    "fp8_fp4_gemm_nt",
    "fp8_fp4_gemm_nt_sm90_fused_wgmma",
    "fp8_fp4_gemm_tn",
    "fp8_fp4_gemm_tt",
    "fp8_gemm_nn",
    "fp8_gemm_nt",
    "fp8_gemm_tn",
    "fp8_gemm_tt",
    "fp8_m_grouped_gemm_nt_masked",
    "get_num_sms",
    "get_pdl",
    "get_tc_util",
    "k_grouped_bf16_gemm_tn_contiguous",
    "k_grouped_fp8_gemm_nt_contiguous",
    "k_grouped_fp8_gemm_tn_contiguous",
    "m_grouped_bf16_gemm_nn_contiguous",
    "m_grouped_bf16_gemm_nt_contiguous",
    "m_grouped_bf16_gemm_nt_masked",
    "m_grouped_fp8_fp4_gemm_nn_contiguous",
    "m_grouped_fp8_fp4_gemm_nt_contiguous",
    "m_grouped_fp8_fp4_gemm_nt_contiguous_sm90_fused_wgmma",
    "m_grouped_fp8_fp4_gemm_nt_masked",
    "m_grouped_fp8_fp4_gemm_nt_masked_sm90_fused_wgmma",
    "m_grouped_fp8_gemm_nn_contiguous",
    "m_grouped_fp8_gemm_nt_contiguous",
    "m_grouped_fp8_gemm_nt_masked",
    "set_block_size_multiple_of",
    "set_ignore_compile_dims",
    "set_num_sms",
    "set_pdl",
    "set_tc_util",
    "testing",
    "utils",
]
__all__ += utils.__all__

__version__ = "2.6.1"  # This is the release of DeepGEMM whose calls these follow.

# The FP8 GEMMs are aliases, because the dtype of the data already says whether it is FP8 or FP4.
fp8_gemm_nt = fp8_fp4_gemm_nt
fp8_gemm_nn = fp8_fp4_gemm_nn
fp8_gemm_tn = fp8_fp4_gemm_tn
fp8_gemm_tt = fp8_fp4_gemm_tt
m_grouped_fp8_gemm_nn_contiguous = m_grouped_fp8_fp4_gemm_nn_contiguous
m_grouped_fp8_gemm_nt_contiguous = m_grouped_fp8_fp4_gemm_nt_contiguous
m_grouped_fp8_gemm_nt_masked = m_grouped_fp8_fp4_gemm_nt_masked
fp8_m_grouped_gemm_nt_masked = m_grouped_fp8_fp4_gemm_nt_masked

cublaslt_gemm_nt = bf16_gemm_nt
cublaslt_gemm_nn = bf16_gemm_nn
cublaslt_gemm_tn = bf16_gemm_tn
cublaslt_gemm_tt = bf16_gemm_tt
bf16_m_grouped_gemm_nt_masked = m_grouped_bf16_gemm_nt_masked

k_grouped_fp8_gemm_nt_contiguous = _refused.for_weight_gradients("k_grouped_fp8_gemm_nt_contiguous")
k_grouped_fp8_gemm_tn_contiguous = _refused.for_weight_gradients("k_grouped_fp8_gemm_tn_contiguous")
k_grouped_bf16_gemm_tn_contiguous = _refused.for_weight_gradients(
    "k_grouped_bf16_gemm_tn_contiguous"
)

if not TYPE_CHECKING:
    __getattr__ = _refused.missing
