import oracle
import pytest
import torch
from oracle import assert_product

from microscale.compat import deep_gemm as dg

K, N = 320, 136

WEIGHT_CASTS = {
    "fp4_g32": lambda w: dg.per_token_cast_to_fp4(w, use_ue8m0=True, gran_k=32),
    "fp4_g128": lambda w: dg.per_token_cast_to_fp4(w, use_ue8m0=False),
    "fp8_b128": lambda w: dg.per_block_cast_to_fp8(w, use_ue8m0=False),
    "fp8_g32": lambda w: dg.per_token_cast_to_fp8(w, use_ue8m0=True, gran_k=32),
}


def values(pair):
    """Decoded as DeepGEMM documents it."""
    data, scales = pair
    if data.dtype == torch.int8:
        nibbles = torch.stack([data & 15, data >> 4 & 15], dim=-1).flatten(-2)
        data = torch.from_numpy(oracle.element_values("mxfp4", nibbles.numpy()))
    if scales.shape[-2] != data.shape[-2]:
        scales = scales.repeat_interleave(128, -2)[..., : data.shape[-2], :]
    group = 32 if scales.shape[-1] == K // 32 else 128
    return data.double() * scales.repeat_interleave(group, -1)[..., :K]


def activations(*shape):
    return dg.per_token_cast_to_fp8(torch.randn(*shape, K).bfloat16(), use_ue8m0=False)


@pytest.mark.parametrize("kind", WEIGHT_CASTS)
def test_dense(backend, kind):
    a, b = activations(5), WEIGHT_CASTS[kind](torch.randn(N, K))
    d = torch.empty(5, N, dtype=torch.bfloat16)
    (dg.fp8_gemm_nt if kind.startswith("fp8") else dg.fp8_fp4_gemm_nt)(a, b, d)
    assert_product(d, values(a), values(b))
    c = torch.randn(5, N)
    d = c.clone()
    dg.fp8_fp4_gemm_nt(a, b, d, c=d)
    assert_product(d, values(a), values(b), c)


@pytest.mark.parametrize(
    ("kind", "limit"), [("fp4_g32", 0.01), ("fp4_g128", 0.01), ("fp8_b128", 0.001)]
)
def test_published_error_limits(kind, limit):
    x, w, d = torch.randn(64, 1024), torch.randn(256, 1024), torch.empty(64, 256).bfloat16()
    dg.fp8_fp4_gemm_nt(dg.per_token_cast_to_fp8(x, False), WEIGHT_CASTS[kind](w), d)
    assert limit / 2 < dg.calc_diff(d, x @ w.T) < limit
    assert dg.calc_diff(torch.tensor([1.0, 0]), torch.tensor([1.0, 1])) == pytest.approx(1 / 3)


@pytest.mark.parametrize("kind", WEIGHT_CASTS)
@pytest.mark.parametrize("prefix_sums", [False, True])
def test_contiguous(backend, kind, prefix_sums):
    ranges = [(0, 3), (128, 128), (128, 257), (384, 385)]
    a, b = activations(512), WEIGHT_CASTS[kind](torch.randn(4, N, K))
    groups = torch.full((512,), -1, dtype=torch.int32)
    for group, (first, end) in enumerate(ranges):
        groups[first:end] = group
    layout = torch.tensor([end for _, end in ranges], dtype=torch.int32) if prefix_sums else groups
    d = torch.full((512, N), 7, dtype=torch.bfloat16)
    dg.m_grouped_fp8_fp4_gemm_nt_contiguous(a, b, d, layout, use_psum_layout=prefix_sums)
    for group, (first, end) in enumerate(ranges):
        assert_product(d[first:end], values(a)[first:end], values(b)[group])
    assert (d[groups < 0] == 7).all()


@pytest.mark.parametrize("kind", WEIGHT_CASTS)
def test_masked(backend, kind):
    a, b = activations(3, 8), WEIGHT_CASTS[kind](torch.randn(3, N, K))
    d, counts = torch.full((3, 8, N), 7, dtype=torch.bfloat16), [8, 0, 1]
    dg.m_grouped_fp8_gemm_nt_masked(a, b, d, torch.tensor(counts, dtype=torch.int32), 4)
    for group, count in enumerate(counts):
        assert_product(d[group, :count], values(a)[group, :count], values(b)[group])
        assert (d[group, count:] == 7).all()


def test_recipes_and_the_hopper_names():
    a, (data, scales) = activations(1, 4), WEIGHT_CASTS["fp4_g32"](torch.randn(1, N, K))
    flat, b = (a[0][0], a[1][0]), (data, scales)
    as_bytes = (data, (scales.log2() + 127).to(torch.uint8).mT.contiguous().mT)
    d, counts, rows = torch.zeros(3, 1, 4, N), torch.tensor([4]), torch.zeros(4).int()
    dg.m_grouped_fp8_fp4_gemm_nt_masked(a, b, d[0], counts, 4, recipe_a=(1, 128), recipe_b=(1, 32))
    dg.m_grouped_fp8_fp4_gemm_nt_masked_sm90_fused_wgmma(
        a, as_bytes, d[1], counts, 4, gran_k=128, gran_k_a=128, gran_k_b=32
    )
    dg.m_grouped_fp8_fp4_gemm_nt_contiguous_sm90_fused_wgmma(flat, b, d[2, 0], rows, gran_k=32)
    for result in d:
        assert_product(result[0], values(flat), values(b)[0])


def test_bad_input():
    a, b, d = activations(4), WEIGHT_CASTS["fp4_g32"](torch.randn(2, N, K)), torch.empty(4, N)
    contiguous = dg.m_grouped_fp8_fp4_gemm_nt_contiguous
    with pytest.raises(ValueError, match="grouped_layout holds 2"):
        contiguous(a, b, d, torch.tensor([0, 0, 1, 2]))
    for ends in ([3, 1], [1, 3]):  # the second group starts at row 128
        with pytest.raises(ValueError, match="no group may end before it starts"):
            contiguous(a, b, d, torch.tensor(ends), use_psum_layout=True)
    with pytest.raises(ValueError, match=r"b's scales have shape \[2, 136, 10\].*\[2, 136, 3\]"):
        contiguous(a, b, d, torch.zeros(4).int(), recipe=(1, 1, 128))
    with pytest.raises(ValueError, match="powers of two"):
        dg.fp8_fp4_gemm_nt((a[0], torch.full((4, 10), 1.5)), (b[0][0], b[1][0]), d)
    with pytest.raises(ValueError, match=r"\(1, 64\)"):
        dg.per_token_cast_to_fp4(torch.ones(2, 64), True, 64)


def test_padding_may_hold_any_scale_and_a_bad_one_shows():
    x = torch.randn(1, 4, K)
    x[0, 1, 0] = torch.inf
    data, scales = dg.per_token_cast_to_fp8(x, True, 32)
    scales[0, 2], scales[0, 3] = 1.5, 0
    b, d = WEIGHT_CASTS["fp4_g32"](torch.randn(1, N, K)), torch.zeros(1, 4, N)
    dg.m_grouped_fp8_fp4_gemm_nt_masked((data, scales), b, d, torch.tensor([3]), 1)
    assert_product(d[0, :1], values((data, scales))[0, :1], values(b)[0])
    assert d[0, 1:3].isnan().all() and not d[0, 3].any()
