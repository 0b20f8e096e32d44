"""DeepGEMM's casts and scale layouts, restated with NumPy and ml_dtypes."""

import os

import ml_dtypes
import numpy as np
import pytest
import torch

from microscale.compat.deep_gemm import testing, utils

FP4 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def scaled(x, tile, largest, use_ue8m0):
    """Returns float32 values times the reciprocal of their tile's scale, and those scales."""
    x, (down, across) = x.float().numpy().copy(), tile
    scales = np.empty((-(-len(x) // down), -(-x.shape[1] // across)), np.float32)
    for i, j in np.ndindex(scales.shape):
        block = x[i * down : (i + 1) * down, j * across : (j + 1) * across]
        scale = max(np.abs(block).max(), np.float32(1e-4)) / np.float32(largest)
        scales[i, j] = 2.0 ** np.ceil(np.log2(float(scale))) if use_ue8m0 else scale
        block *= np.float32(1) / scales[i, j]
    return x, scales


@pytest.fixture
def x():
    x = torch.randn(70, 200).bfloat16()  # Values this short often land on ties.
    x[:33, :32], x[40] = 0, x[40] * 1e-5
    return x


@pytest.mark.parametrize("use_ue8m0", [False, True])
@pytest.mark.parametrize(
    ("cast", "tile"),
    [
        (utils.per_token_cast_to_fp8, (1, 32)),
        (utils.per_token_cast_to_fp8, (1, 128)),
        (utils.per_block_cast_to_fp8, (32, 32)),
        (utils.per_block_cast_to_fp8, (128, 128)),
        (utils.per_channel_cast_to_fp8, (32, 1)),
        (lambda x, use_ue8m0, _: utils.per_custom_dims_cast_to_fp8(x, (0,), use_ue8m0), (1, 200)),
    ],
)
def test_fp8_bytes(x, cast, tile, use_ue8m0):
    data, scales = cast(x, use_ue8m0, max(tile))
    values, expected = scaled(x, tile, 448, use_ue8m0)
    assert np.array_equal(scales, expected[:, 0] if tile == (1, 200) else expected)
    assert data.dtype == torch.float8_e4m3fn and data.is_contiguous()
    expected = values.astype(ml_dtypes.float8_e4m3fn).view(np.uint8)
    assert np.array_equal(data.view(torch.uint8), expected)


@pytest.mark.parametrize("use_ue8m0", [False, True])
@pytest.mark.parametrize("columns", [32, 128])
def test_fp4_bytes(x, columns, use_ue8m0):
    data, scales = utils.per_token_cast_to_fp4(x, use_ue8m0, columns)
    values, expected = scaled(x, (1, columns), 6, use_ue8m0)
    # argmin takes the first of two that are equally near, which is the one toward zero.
    magnitudes = np.abs(np.abs(values.astype(np.float64))[..., None] - FP4).argmin(-1)
    codes = magnitudes + 8 * ((values < 0) & (magnitudes > 0))
    assert np.array_equal(scales, expected) and data.dtype == torch.int8
    assert np.array_equal(data.view(torch.uint8), codes[:, ::2] + 16 * codes[:, 1::2])
    transposed = utils.transpose_packed_fp4(data).view(torch.uint8)
    assert np.array_equal(transposed, codes.T[:, ::2] + 16 * codes.T[:, 1::2])

    if use_ue8m0:
        scales = utils.per_token_cast_to_fp4(x, True, columns, use_packed_ue8m0=True)[1]
        assert (scales.view(torch.uint8)[:, -1] == 127).all()  # The filler is 1.
    restored = np.copysign(FP4[magnitudes], values) * expected.repeat(columns, 1)[:, :200]
    found = utils.cast_back_from_fp4(data, scales, columns, use_packed_ue8m0=use_ue8m0)
    assert np.array_equal(found, restored.astype(np.float32))


def test_fp4_ties_go_toward_zero():
    x = torch.tensor([[6, 0.75, 1.75, 3.5, -0.25, -0.75]])
    data, _ = utils.per_token_cast_to_fp4(x, True)
    assert data.view(torch.uint8).tolist() == [[0x17, 0x53, 0x90]]


@pytest.mark.parametrize("cast", [utils.per_token_cast_to_fp8, utils.per_token_cast_to_fp4])
@pytest.mark.parametrize("use_ue8m0", [False, True])
def test_a_value_that_is_not_finite_is_not_lost(cast, use_ue8m0):
    x = torch.tensor([[1, torch.nan], [-torch.inf, 1], [1, 1]])
    assert cast(x, use_ue8m0)[1].isnan().flatten().tolist() == [True, True, False]


def test_rounding_up_to_powers_of_two():
    found = utils.ceil_to_ue8m0(torch.tensor([0, 1e-40, -3, 4, 4 + 2**-21, 3e38]))
    assert found.log2().tolist() == [-126, -126, 2, 2, 3, 127]


@pytest.mark.parametrize("shape", [(5, 6), (3, 5, 6), (2, 8, 1)])
def test_column_major_layouts(shape):
    exponents = torch.randint(1, 255, shape)
    scales, count = (2.0 ** (exponents - 127).double()).float(), shape[-1]
    floats = utils.get_mn_major_tma_aligned_tensor(scales)
    assert torch.equal(floats, scales) and floats.stride() == (8 * count, 1, 8)[-len(shape) :]
    assert utils.get_mn_major_tma_aligned_tensor(floats) is floats

    words = utils.get_mn_major_tma_aligned_packed_ue8m0_tensor(floats)
    assert words.dtype == torch.int32
    assert words.stride() == (8 * words.shape[-1], 1, 8)[-len(shape) :]
    found = (words.long()[..., None] >> torch.arange(0, 32, 8) & 255).flatten(-2)
    assert torch.equal(found[..., :count], exponents) and not found[..., count:].any()


def test_packing_never_rounds_a_scale():
    scales = torch.full((130, 1), 3.0)
    scales[[0, 128]] = 2
    pack = utils.get_mn_major_tma_aligned_packed_ue8m0_tensor
    with pytest.raises(ValueError, match="powers of two, but one is 3"):
        pack(scales)
    found = pack(scales, psum_layout=torch.tensor([1, 129]).int())
    assert found.flatten().tolist() == [128, *[0] * 127, 128, 0]


@pytest.mark.parametrize("major", [9, 10])
def test_the_required_layout_follows_the_device(monkeypatch, major):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (major, 0))
    blocks, transform = torch.tensor([[[1.0], [4.0]]]), utils.transform_sf_into_required_layout
    arguments = 130, 128, (1, 128, 128), 1, False
    assert transform(blocks, *arguments, disable_ue8m0_cast=True) is blocks
    found = transform(blocks, *arguments)
    assert found.flatten().tolist() == ([1, 4] if major == 9 else [127] * 128 + [129] * 2)
    assert transform(found, *arguments) is found
    with pytest.raises(ValueError, match=r"must be \[1, 130, 1\]"):
        transform(blocks, 130, 128, (1, 128, 128), 1, is_sfa=True)


def test_the_helpers_for_tests(monkeypatch):
    x, calls = torch.zeros(2, 3), []
    assert testing.count_bytes(x, None, (x.half(), [x[0]])) == 24 + 12 + 12
    testing.assert_bitwise_equal(x.T, x.T.clone())
    with pytest.raises(AssertionError, match="signs: 6 of 6"):
        testing.assert_bitwise_equal(x, -x, "signs")
    first, second = testing.bench_kineto(lambda: calls.append(1), ("a", "b"), num_tests=2)
    assert first > second == 0 and len(calls) == 3
    testing.test_filter(lambda: False)(lambda: pytest.fail())()
    monkeypatch.setenv("A_SETTING", "1")
    assert testing.ignore_env("A_SETTING", lambda: True)(os.getenv)("A_SETTING") is None
    assert os.environ["A_SETTING"] == "1"
