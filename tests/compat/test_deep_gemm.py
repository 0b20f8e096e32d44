import contextlib

import oracle
import pytest
import torch
from oracle import assert_matmul
from torch.utils.flop_counter import FlopCounterMode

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
    group = 32 if scales.shape[-1] == K // 32 else 128
    if scales.shape[-2] != data.shape[-2]:
        scales = scales.repeat_interleave(group, -2)[..., : data.shape[-2], :]
    return data.double() * scales.repeat_interleave(group, -1)[..., :K]


def varied(*shape):
    """Has magnitudes that differ by row and by block, so that a misplaced scale shows."""
    exponents = torch.randint(-4, 5, (*shape, K // 32)).repeat_interleave(32, -1)
    return torch.randn(*shape, K) * 2.0**exponents


def activations(*shape, use_ue8m0=False):
    return dg.per_token_cast_to_fp8(varied(*shape).bfloat16(), use_ue8m0)


def packed(scales):
    """Four exponents to an int32, lowest byte first, and column-major. The filler is NaN."""
    exponents = torch.nn.functional.pad(scales.log2() + 127, (0, -scales.shape[-1] % 4), value=255)
    words = (exponents.long().unflatten(-1, (-1, 4)) << torch.arange(0, 32, 8)).sum(-1)
    return words.int().mT.contiguous().mT


@pytest.fixture
def alignment():
    yield dg.set_mk_alignment_for_contiguous_layout
    dg.set_mk_alignment_for_contiguous_layout(128)


@pytest.fixture(params=["read back", "fixed shapes"])
def either_path(request):
    """Under a dispatch mode, calls take the path of GPUs and compilers, which reads no value."""
    is_traced = request.param == "fixed shapes"
    return FlopCounterMode(display=False) if is_traced else contextlib.nullcontext()


@pytest.mark.parametrize("kind", WEIGHT_CASTS)
def test_dense(backend, kind):
    a, b = activations(5), WEIGHT_CASTS[kind](torch.randn(N, K))
    d = torch.empty(5, N, dtype=torch.bfloat16)
    (dg.fp8_gemm_nt if kind.startswith("fp8") else dg.fp8_fp4_gemm_nt)(a, b, d)
    assert_matmul(d, values(a), values(b))
    c = torch.randn(5, N)
    d = c.clone()
    dg.fp8_fp4_gemm_nt(a, b, d, c=d)
    assert_matmul(d, values(a), values(b), c)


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
        assert_matmul(d[first:end], values(a)[first:end], values(b)[group])
    assert not d[groups < 0].any()


@pytest.mark.parametrize("kind", WEIGHT_CASTS)
def test_masked(backend, kind):
    a, b = activations(3, 8), WEIGHT_CASTS[kind](torch.randn(3, N, K))
    d, counts = torch.full((3, 8, N), 7, dtype=torch.bfloat16), [8, 0, 1]
    dg.m_grouped_fp8_gemm_nt_masked(a, b, d, torch.tensor(counts, dtype=torch.int32), 4)
    for group, count in enumerate(counts):
        assert_matmul(d[group, :count], values(a)[group, :count], values(b)[group])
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
        assert_matmul(result[0], values(flat), values(b)[0])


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
        contiguous(a, b, d, torch.zeros(4).int(), recipe=(1, 1, 64))
    with pytest.raises(ValueError, match="groups of 32 need a recipe"):
        contiguous(a, (b[0], packed(b[1])), d, torch.zeros(4).int())
    with pytest.raises(ValueError, match="grouped_layout holds -2"):
        contiguous(a, b, d, torch.tensor([0, -2, 1, 1]))
    with pytest.raises(ValueError, match="grouped_layout holds 5"):
        contiguous(a, b, d, torch.tensor([1, 5]), use_psum_layout=True)
    with pytest.raises(ValueError, match="alignment is 0"):
        dg.set_mk_alignment_for_contiguous_layout(0)
    with pytest.raises(TypeError, match="d is a NoneType"):
        dg.fp8_fp4_gemm_nt(a, (b[0][0], b[1][0]), None)


def test_what_is_refused():
    with pytest.raises(NotImplementedError, match="weight gradients"):
        dg.k_grouped_fp8_gemm_tn_contiguous()
    with pytest.raises(NotImplementedError, match="E2M1"):
        dg.m_grouped_fp8_fp4_gemm_nt_masked_sm90_fused_wgmma(*[None] * 5, b_is_int4_sym=True)
    with pytest.raises(AttributeError, match="no attention kernels"):
        dg.fp8_paged_mqa_logits()


def test_padding_may_hold_any_scale_and_a_bad_one_shows():
    x = torch.randn(1, 4, K)
    x[0, 1, 0] = torch.inf
    data, scales = dg.per_token_cast_to_fp8(x, True, 32)
    scales[0, 2], scales[0, 3] = 1.5, 0
    b, d = WEIGHT_CASTS["fp4_g32"](torch.randn(1, N, K)), torch.zeros(1, 4, N)
    dg.m_grouped_fp8_fp4_gemm_nt_masked((data, scales), b, d, torch.tensor([3]), 1)
    assert_matmul(d[0, :1], values((data, scales))[0, :1], values(b)[0])
    assert d[0, 1:3].isnan().all() and not d[0, 3].any()


@pytest.mark.parametrize("zero_padding", [True, False])
def test_prefix_sums_follow_the_alignment(alignment, either_path, zero_padding):
    alignment(224)
    ranges = [(0, 100), (224, 224), (224, 424), (448, 449)]
    a, b = activations(700), WEIGHT_CASTS["fp4_g32"](varied(4, N))
    a[1][100:224] = torch.nan
    d, ends = torch.full((700, N), 7.0), torch.tensor([end for _, end in ranges]).int()
    with either_path:
        dg.m_grouped_fp8_gemm_nt_contiguous(
            a, b, d, ends, use_psum_layout=True, ensure_zero_padding=zero_padding
        )
    for group, (first, end) in enumerate(ranges):
        assert_matmul(d[first:end], values(a)[first:end], values(b)[group])
    padding = torch.cat([d[100:224], d[424:448], d[449:672]])
    assert (padding == (0 if zero_padding else 7)).all() and (d[672:] == 7).all()


@pytest.mark.parametrize("groups", [[1, -1, 0, 1, -1], [-1, -1], []])
def test_groups_in_any_order(either_path, groups):
    a, b = activations(len(groups)), WEIGHT_CASTS["fp8_b128"](varied(2, N))
    d = torch.full((len(groups), N), torch.nan)
    with either_path:
        dg.m_grouped_fp8_gemm_nn_contiguous(a, (b[0].mT, b[1].mT), d, torch.tensor(groups).int())
    for row, group in enumerate(groups):
        assert_matmul(d[row, None], values(a)[row, None], values(b)[group] * (group >= 0))


@pytest.mark.parametrize("last", [(64,), (None,), (True, 64), (False,), (False, 64), (64, False)])
def test_both_orders_of_the_last_arguments(last):
    a, b, d = activations(128), WEIGHT_CASTS["fp4_g32"](varied(1, N)), torch.ones(128, N)
    options = None, None, None, "nk", False, True, *last
    dg.m_grouped_fp8_fp4_gemm_nt_contiguous(a, b, d, torch.tensor([2]), *options)
    assert d[:2].all() and (d[2:] == (False in last)).all()


@pytest.mark.parametrize("cast", [dg.per_token_cast_to_fp8, dg.per_token_cast_to_fp4])
@pytest.mark.parametrize("columns", [32, 128])
def test_packed_scales(backend, cast, columns):
    a, b = dg.per_token_cast_to_fp8(varied(2, 5), True, columns), cast(varied(2, N), True, columns)
    (x, x_scales), (w, w_scales) = ((data, packed(scales)) for data, scales in (a, b))
    options = {} if columns == 128 else {"recipe_a": (1, 32), "recipe_b": (1, 32)}
    d, counts = torch.zeros(3, 2, 5, N), torch.tensor([3, 2]).int()
    dg.fp8_m_grouped_gemm_nt_masked((x, x_scales), (w, w_scales), d[0], counts, 2, **options)
    dg.fp8_gemm_nt((x[1], x_scales[1]), (w[1], w_scales[1]), d[1, 1], **options)
    dg.m_grouped_fp8_gemm_nt_contiguous(
        (x[1], x_scales[1]), (w, w_scales), d[2, 1], torch.ones(5).int(), **options
    )
    assert_matmul(d[0, 0, :3], values(a)[0, :3], values(b)[0])
    for result, rows in zip(d[:, 1], (2, 5, 5), strict=True):
        assert_matmul(result[:rows], values(a)[1, :rows], values(b)[1])


@pytest.mark.parametrize("recipe", [None, (1, 32, 32)])
def test_blocks_of_32_by_32(recipe):
    a = dg.per_token_cast_to_fp8(varied(3), True, 32)
    b, d = (
        dg.per_block_cast_to_fp8(varied(N) * torch.arange(N)[:, None], True, 32),
        torch.empty(3, N),
    )
    dg.fp8_gemm_nt(a, b, d, recipe=recipe)
    assert_matmul(d, values(a), values(b))
    scales = dg.transform_sf_into_required_layout(b[1], N, K, (1, 32, 32), is_sfa=False)
    dg.fp8_gemm_nt(a, (b[0], scales), d.zero_(), recipe=(1, 32, 32))
    assert_matmul(d, values(a), values(b))


@pytest.mark.parametrize("form", ["nt", "nn", "tn", "tt"])
@pytest.mark.parametrize("kind", ["fp4_g32", "fp8_b128"])
def test_transposed_forms(form, kind):
    def flipped(data, scales):
        if data.dtype == torch.int8:  # A byte of [K, N / 2] holds two neighbours along N.
            nibbles = torch.stack([data & 15, data >> 4 & 15], dim=-1).flatten(-2).T
            return (nibbles[:, ::2] | nibbles[:, 1::2] << 4).contiguous(), scales.T
        return data.T.contiguous(), scales.T

    a, b, d = activations(6), WEIGHT_CASTS[kind](varied(N)), torch.empty(6, N)
    left, right = a if form[0] == "n" else flipped(*a), b if form[1] == "t" else flipped(*b)
    getattr(dg, f"fp8_fp4_gemm_{form}")(left, right, d)
    assert_matmul(d, values(a), values(b))


def test_fp4_bytes_that_are_only_strided():
    a, b, d = activations(2), WEIGHT_CASTS["fp4_g128"](varied(N)), torch.empty(2, N)
    dg.fp8_fp4_gemm_nt_sm90_fused_wgmma(a, (b[0].T.contiguous().T, b[1]), d, gran_k=128)
    assert_matmul(d, values(a), values(b))


def test_a_compiled_call_reads_the_weights_that_it_is_given():
    def layer(a, b, d, groups):
        dg.fp8_gemm_nt(a, (b[0][1], b[1][1]), d[0])
        dg.m_grouped_fp8_gemm_nt_contiguous(a, b, d[1], groups)

    a, d = activations(3, use_ue8m0=True), torch.empty(2, 3, N)
    b = WEIGHT_CASTS["fp4_g32"](varied(2, N))
    compiled = torch.compile(layer, fullgraph=True, backend="eager")
    for _ in range(2):
        b[0].data[1, 5, 5] += 1
        compiled((a[0], packed(a[1])), b, d, torch.ones(3).int())
        for result in d:
            assert_matmul(result, values(a), values(b)[1])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_gemms_without_scales(dtype):
    a, b, c = torch.randn(2, 3, 40).bfloat16(), torch.randn(2, 5, 40).bfloat16(), torch.randn(3, 5)
    d = torch.full((4, 2, 3, 5), 7, dtype=dtype)
    dg.bf16_gemm_tn(a[1].T, b[1].T, d[0, 1])
    dg.m_grouped_bf16_gemm_nt_masked(a, b, d[1], torch.tensor([0, 2]), 1)
    dg.m_grouped_bf16_gemm_nn_contiguous(a[1], b.mT, d[2, 1], torch.tensor([1, 1, -1]))
    for result in d[:3, 1, :2]:
        assert_matmul(result, a[1, :2].double(), b[1].double())
    assert (d[1, 0] == 7).all() and (d[1, 1, 2] == 7).all() and not d[2, 1, 2].any()
    dg.cublaslt_gemm_nt(a[0], b[0], d[3, 0], c=c)
    assert_matmul(d[3, 0], a[0].double(), b[0].double(), c)


def test_settings(monkeypatch):
    before = dg.get_num_sms()
    dg.set_num_sms(before + 3)
    assert dg.get_num_sms() == before + 3
    dg.set_num_sms(0)
    assert dg.get_num_sms() == before > 0
    best = dg.get_theoretical_mk_alignment_for_contiguous_layout
    for major, expected in ((9, [128] * 5), (10, [224, 32, 32, 64, 224])):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda major=major: (major, 0))
        assert [best(rows) for rows in (None, 1, 32, 33, 999)] == expected
