"""GEMMs with float weights that cuBLAS would first have to convert, or take as a batch."""

import triton
import triton.language as tl

from .dots import dot_terms, load_operand
from .numbers import load_floats, store_floats
from .views import load_view


@triton.jit(do_not_specialize=["rows"])
def float_linear_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    X: tl.constexpr,
    GROUPS: tl.constexpr,
    N: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Multiplies each of GROUPS parts of a row by its own matrix in `weight` [GROUPS, N, K].

    A tile under 16 rows spreads K over its threads, and takes no tensor cores. A router then has
    many short programs rather than a few long ones.
    """
    K: tl.constexpr = X.width // GROUPS
    row = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    n, group = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :], tl.program_id(2)
    column = group * N + n
    matrix = weight + column.to(tl.int64) * K
    if BLOCK_M < 16:
        products = tl.zeros([BLOCK_M, BLOCK_N, BLOCK_K], tl.float32)
        for first in range(0, K, BLOCK_K):
            # Loads of four elements give both operands one layout, whatever their types.
            k = tl.max_contiguous(first + tl.arange(0, BLOCK_K), 4)[None, None, :]
            own = row[:, :, None]
            inputs = load_view(x, own, group * K + k, (own < rows) & (k < K), X)
            products += inputs * load_floats(matrix[:, :, None] + k, (n < N)[:, :, None] & (k < K))
        sums = tl.sum(products, 2)
    else:
        sums = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
        for first in range(0, K, BLOCK_K):
            k = first + tl.arange(0, BLOCK_K)
            inputs = load_view(x, row, group * K + k[None, :], (row < rows) & (k < K)[None, :], X)
            pointers, mask = matrix + k[:, None], (n < N) & (k < K)[:, None]
            if weight.dtype.element_ty == tl.bfloat16:  # Three terms hold a float32 exactly.
                sums = dot_terms(inputs, load_operand(pointers, mask), sums, weight, 3)
            else:
                sums = tl.dot(inputs, load_floats(pointers, mask), sums, input_precision="ieee")
    if bias is not None:
        sums += load_floats(bias + column, n < N)
    store_floats(out + row * (GROUPS * N) + column, sums, (row < rows) & (n < N))
