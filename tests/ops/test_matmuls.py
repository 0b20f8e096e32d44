import math

import numpy as np
import oracle
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from oracle import ALL, DTYPES, MX, ROW_WISE, SPECS, assert_identical, assert_matmul, exact_values

import microscale as mx

F32 = torch.float32


def weights(format, *shape):
    return mx.prepare(mx.quantize(torch.randn(shape), format))


@pytest.mark.parametrize("format", ALL)
@pytest.mark.parametrize("rows", [1, 2, 3, 4, 15])
def test_linear_matches_float64_for_every_pair(backend, format, rows):
    w, bias, x = weights(format, 70, 290), torch.randn(70), torch.randn(rows, 290)
    values = exact_values(w)
    for dtype in DTYPES:
        assert_matmul(
            mx.linear(x.to(dtype), w, bias.to(dtype)), x.to(dtype).double(), values, bias.to(dtype)
        )
        assert_matmul(mx.linear(x.to(dtype), w, out_dtype=F32), x.to(dtype).double(), values)
    for name in ROW_WISE:
        assert_matmul(
            mx.linear(x, w, bias, activation_format=name), oracle.rounded(x, name), values, bias
        )
    for name in ALL:
        q = mx.quantize(x, name)
        assert_matmul(mx.linear(q, w, out_dtype=F32), exact_values(q), values)


@given(
    rows=st.sampled_from([1, 1, 2, 4, 5, 7, 25, 130]),
    n=st.integers(1, 150),
    k=st.integers(1, 600),
    format=st.sampled_from(ALL),
    activation_format=st.sampled_from([None, None, *ROW_WISE]),
    dtype=st.sampled_from(DTYPES),
    power=st.sampled_from([1, 5]),
)
def test_linear_of_any_size(backend, rows, n, k, format, activation_format, dtype, power):
    x, w = (
        (torch.randn(rows, k) ** power).to(dtype),
        mx.quantize(torch.randn(n, k) ** power, format),
    )
    result = mx.linear(x, w, activation_format=activation_format, out_dtype=F32)
    assert_matmul(result, oracle.rounded(x, activation_format), exact_values(w))


@pytest.mark.parametrize("format", MX)
@pytest.mark.parametrize("scale_bytes", [range(218), range(256)], ids=["ordinary", "all"])
def test_every_finite_code_under_every_scale_byte_is_multiplied_exactly(
    backend, format, scale_bytes
):
    codes = np.arange(1 << SPECS[format][1])
    values = oracle.element_values(format, codes)
    codes = np.resize(
        codes[np.isfinite(values) & (values != -2 if format == "mxint8" else True)], 256
    )
    scales = torch.tensor(scale_bytes, dtype=torch.uint8).repeat_interleave(8)[:, None]
    w = mx.QuantizedTensor(format, oracle.pack(format, np.resize(codes, (len(scales), 32))), scales)
    x = torch.eye(32).bfloat16()
    values = exact_values(w).float()
    if backend == "triton":  # documented: a GPU's weights end where bfloat16 does, at 2^-133
        values = values.where(values.abs() >= 2.0**-126, values.bfloat16().float())
    expected = (x.double() @ values.double().T).float() + 0.0
    w = mx.prepare(w)
    for activation_format in (None, "mxint8"):
        for rows in (slice(0, 32), slice(5, 6), slice(18, 20)):
            result = mx.linear(x[rows], w, activation_format=activation_format, out_dtype=F32)
            assert_identical(result + 0.0, expected[rows])


@pytest.mark.parametrize("format", ALL)
@pytest.mark.parametrize("dtype", DTYPES)
def test_no_operand_is_rounded_again(backend, format, dtype):
    """Against one-hot rows nothing is summed, so every bit of the other operand must survive."""
    w = weights(format, 20, 256)
    assert torch.equal(mx.linear(torch.eye(256, dtype=dtype), w, out_dtype=F32), mx.dequantize(w).T)

    with mx.use_backend("reference"):
        identity = mx.quantize(torch.eye(512), "mxfp4" if format == "nvfp4" else format, "rceil")
    if format == "nvfp4":  # elements of 4, under E4M3 scales of 1
        ones = torch.full((512, 32), 0x38, dtype=torch.uint8)
        identity = mx.QuantizedTensor(format, identity.codes, ones, None, torch.tensor(0.25))
    x = torch.randn(3, 512).to(dtype)
    x[:, 40] *= 2.0**-13  # a block that needs three digits
    x[:, 100:102] = torch.tensor([2.0**15, 2.0**-14])  # and one that is left over
    for rows in (x[:1], x):
        assert torch.equal(mx.linear(rows, mx.prepare(identity), out_dtype=F32), rows.float())


@pytest.mark.parametrize("format", ["mxfp4", "mxfp6_e2m3", "mxint8", "nvfp4"])
@pytest.mark.parametrize("rows", [1, 4, 9])
def test_integer_sums_do_not_saturate(backend, format, rows):
    w = mx.quantize(
        torch.tensor([[1.0], [-1.0]]).expand(2, 256) * oracle.magnitudes(format)[-1], format
    )
    for code in (127, 128, 129):
        codes = torch.full((rows, 256), code, dtype=torch.uint8)
        x = mx.QuantizedTensor("mxint8", codes, torch.full((rows, 8), 127, dtype=torch.uint8))
        assert_matmul(mx.linear(x, w, out_dtype=F32), exact_values(x), exact_values(w))
    for value in (255 / 128, -255 / 128, 1.98, 2 - 2.0**-21):
        x = torch.full((rows, 256), value)
        assert_matmul(mx.linear(x, w), x.double(), exact_values(w), random=False)


@pytest.mark.parametrize("format", ALL)
@pytest.mark.parametrize("exponent", [-120, -85, 80, 115])
@pytest.mark.parametrize("rows", [1, 6])
def test_opposite_extremes_cancel(backend, format, exponent, rows):
    w = mx.quantize(torch.randn(20, 160) * 2.0**exponent, format)
    x = (torch.randn(rows, 160) * 2.0**-exponent).bfloat16()
    for name in (None, "mxint8", "mxfp8"):
        result = mx.linear(x, w, activation_format=name, out_dtype=F32)
        # Documented: a GPU's weights end where bfloat16 does, at 2^-133.
        values = mx.dequantize(w, torch.bfloat16 if backend == "triton" and format in MX else F32)
        assert_matmul(result, oracle.rounded(x, name), values.double())


@pytest.mark.parametrize(
    ("format", "code"),
    [("mxint8", 0x80), ("mxfp8_e4m3", 0xFF), ("mxfp8_e5m2", 0x7C), ("mxfp8_e5m2", 0x7D)],
)
def test_special_codes_in_weights(backend, format, code):
    w = mx.quantize(torch.randn(20, 64), format)
    w.codes[3, 7] = code
    x = -torch.rand(2, 64) - 1
    expected = (oracle.rounded(x, "mxint8") @ exact_values(w).T).float()
    torch.testing.assert_close(
        mx.linear(x, w, activation_format="mxint8"), expected, equal_nan=True
    )


@pytest.mark.parametrize("format", ROW_WISE)
@pytest.mark.parametrize("activation_format", [None, "mxint8", "mxfp4", "nvfp4", "fp8_g128"])
def test_a_nan_reaches_just_its_row_or_column(backend, format, activation_format):
    x, w = torch.randn(6, 300).bfloat16(), torch.randn(20, 300)
    x[0, 299] = math.nan
    for rows in (1, 6):
        result = mx.linear(x[:rows], mx.quantize(w, format), activation_format=activation_format)
        assert result[0].isnan().all() and result[1:].isfinite().all()
    w[17, 0] = math.inf
    result = mx.linear(x[1:], mx.quantize(w, format), activation_format=activation_format)
    assert torch.equal(result.isnan(), (torch.arange(20) == 17).expand(5, 20))


def surrounded(tensor):
    """A copy with 0xFF in the memory before and after it."""
    memory = torch.full((tensor.nbytes + 8192,), 0xFF, dtype=torch.uint8)
    return memory[4096:-4096].view(tensor.dtype).view(tensor.shape).copy_(tensor), memory


@pytest.mark.parametrize("format", ALL)
@pytest.mark.parametrize("k", [33, 96, 2880])
def test_tails_ignore_their_surroundings(backend, format, k):
    def hostile(q):
        codes = q.codes.clone()
        codes[..., -(-k * SPECS[format][1] // 8) :] = 0xFF  # the padding, too
        parts = (surrounded(part)[0] for part in (codes, q.scales))
        return mx.QuantizedTensor(format, *parts, q.shape, q.global_scale)

    w = mx.quantize(surrounded(torch.randn(19, k))[0], format)
    for rows in (1, 5):
        x = surrounded(torch.randn(rows, k).bfloat16())[0]
        out, memory = surrounded(torch.zeros(rows, 19))
        assert_matmul(mx.linear(x, hostile(w), out=out), x.double(), exact_values(w))
        q = mx.quantize(x, format)
        assert_matmul(mx.linear(hostile(q), hostile(w), out=out), exact_values(q), exact_values(w))
        assert (memory[:4096] == 0xFF).all() and (memory[-4096:] == 0xFF).all()


@pytest.mark.parametrize("format", ALL)
@pytest.mark.parametrize("activation_format", [None, "mxint8", "fp8_g128"])
def test_ragged_and_empty_groups(backend, format, activation_format):
    counts = [1, 31, 0, 33]
    scales = torch.tensor([1, 50, 1, 0.01])[:, None, None]  # NVFP4 gets a global scale for each
    w = mx.prepare(mx.quantize(torch.randn(4, 21, 70) * scales, format))
    padded = torch.randn(4, 35, 70)
    for group, count in enumerate(counts):
        padded[group, count:] = math.nan
    packed = torch.cat([*(padded[g, :count] for g, count in enumerate(counts)), padded[2, :3]])

    options = {"activation_format": activation_format}
    contiguous = mx.grouped_linear(packed, w, torch.tensor(counts).cumsum(0).int(), **options)
    masked = mx.masked_linear(padded, w, torch.tensor(counts), **options)
    *parts, unused = contiguous.split([*counts, 3])
    assert not unused.any()
    for group, count in enumerate(counts):
        x = oracle.rounded(padded[group, :count], activation_format)
        assert_matmul(parts[group], x, exact_values(w)[group])
        assert_matmul(masked[group, :count], x, exact_values(w)[group])
        assert not masked[group, count:].any()


@pytest.mark.parametrize("format", ["mxint8", "nvfp4", "fp8_b128"])
def test_masked_rows_of_quantized_activations(backend, format):
    x = mx.quantize(torch.randn(2, 131, 64) * torch.tensor([1, 90])[:, None, None], format)
    w, out = weights("mxfp4", 2, 9, 64), torch.full((2, 131, 9), 7.0)
    assert mx.masked_linear(x, w, torch.tensor([2, 130]), out=out) is out
    for group, count in enumerate([2, 130]):
        assert_matmul(out[group, :count], exact_values(x)[group, :count], exact_values(w)[group])
        assert (out[group, count:] == 7).all()


def test_quantized_activations_are_rounded_again_only_to_another_format(backend):
    x, w = mx.quantize(torch.randn(3, 64), "mxfp6", "ceil"), weights("mxfp4", 9, 64)
    assert_identical(mx.linear(x, w, activation_format="mxfp6"), mx.linear(x, w))
    again = oracle.rounded(mx.dequantize(x), "mxfp4")
    assert_matmul(mx.linear(x, w, activation_format="mxfp4"), again, exact_values(w))


def test_a_global_scale_for_each_row_of_the_weights(backend):
    q = mx.quantize(torch.randn(40, 48), "nvfp4")
    w = mx.QuantizedTensor("nvfp4", q.codes, q.scales, global_scale=torch.randn(40, 1) * 9)
    for x in (torch.randn(1, 48).bfloat16(), torch.randn(7, 48)):
        assert_matmul(mx.linear(x, w, out_dtype=F32), x.double(), exact_values(w))


@pytest.mark.parametrize("format", ALL)
def test_the_thread_count_changes_no_result(variant, format):
    w, x = weights(format, 200, 300), torch.randn(20, 300).bfloat16()

    def results(threads):
        torch.set_num_threads(threads)
        return [
            mx.linear(x[:rows], w, activation_format=name, out_dtype=F32)
            for rows in (1, 3, 20)
            for name in (None, "mxint8")
        ]

    assert_identical(torch.cat(results(3)), torch.cat(results(1)))


@pytest.mark.parametrize("format", ALL)
def test_with_mxint8_a_row_does_not_depend_on_its_batch(variant, format):
    w, x = weights(format, 35, 600), torch.randn(131, 600)
    whole = mx.linear(x, w, activation_format="mxint8")
    for rows in (1, 2, 3, 4, 5, 13):
        assert_identical(mx.linear(x[-rows:], w, activation_format="mxint8"), whole[-rows:])


@pytest.mark.parametrize("format", MX)
@pytest.mark.parametrize(
    ("weight_exponent", "exponent"),
    [(-70, -60), (-47, -70), (-47, -80), (-30, -95), (0, -125), (-125, 0), (20, 62), (60, 60)],
)
def test_products_near_float32s_limits_are_not_flushed(variant, format, weight_exponent, exponent):
    """bfloat16 instructions drop subnormals, so these values lie on both sides of their bounds."""
    signs = torch.randn(20, 64).sign()
    w = mx.quantize(signs * torch.randint(1, 5, (20, 64)) * 2.0**weight_exponent, format)
    x = torch.zeros(17, 64)
    x[:, :2] = torch.tensor([65, 64]) * 2.0 ** (exponent - 6)  # Opposite weights nearly cancel.
    expected = x.double() @ exact_values(w).T
    for rows, name in ((x.bfloat16(), None), (x, None), (x, "mxint8")):
        result = mx.linear(rows, w, activation_format=name, out_dtype=F32)
        torch.testing.assert_close(result, expected.float(), rtol=0, atol=2.0**-148)


@pytest.mark.parametrize("format", ["mxfp4", "mxfp6_e2m3", "mxint8"])
def test_with_mxint8_an_extreme_row_changes_no_other(variant, format):
    w = weights(format, 50, 320)
    x = torch.randn(40, 320) * 2.0 ** torch.randint(-12, 12, (40, 10)).repeat_interleave(32, 1)
    plain = mx.linear(x, w, activation_format="mxint8")
    for value in (2.0**-120, 2.0**100, math.nan):
        x[0] = value
        assert_identical(mx.linear(x, w, activation_format="mxint8")[1:], plain[1:])


@pytest.mark.parametrize("format", ["mxfp4", "mxfp8_e4m3", "nvfp4"])
@pytest.mark.parametrize(("rows", "n", "k"), [(16, 16, 16), (33, 48, 272), (65, 112, 1040)])
def test_tiles_with_every_kind_of_tail(variant, format, rows, n, k):
    values = torch.randn(n, k)
    values[1], values[:, :32] = -0.0, values[:, :32] * (k < 32)  # Their scales are the least.
    w, x = mx.quantize(values, format), torch.randn(rows, k)
    for dtype in DTYPES:
        result = mx.linear(x.to(dtype), w, out_dtype=F32)
        assert_matmul(result, x.to(dtype).double(), exact_values(w))


def test_more_rows_than_are_staged_at_once():
    x, w = torch.randn(2500, 2100), weights("mxfp4", 17, 2100)
    assert_matmul(mx.linear(x, w), x.double(), exact_values(w))


@pytest.mark.parametrize(
    ("x_format", "w_format", "published"),
    [
        ("mxfp8", "mxfp8", 28.46),
        ("mxfp8", "mxfp4", 18.79),
        ("nvfp4", "nvfp4", 17.43),
        ("mxfp4", "mxfp4", 16.04),
    ],
)
def test_published_sqnr(x_format, w_format, published):
    x, w = torch.randn(2, 512, 2048).bfloat16()
    result = mx.linear(mx.quantize(x, x_format), mx.quantize(w, w_format))
    assert oracle.sqnr(x.double() @ w.double().T, result) == pytest.approx(published, abs=0.1)


def test_shapes_and_dtypes(backend):
    w, x = weights("mxfp4", 5, 64), torch.randn(2, 3, 64)
    assert mx.linear(x, w).shape == (2, 3, 5) and mx.linear(x[0, 0], w).shape == (5,)
    assert mx.linear(x[:, :0], w).shape == (2, 0, 5)
    assert mx.linear(x, weights("mxfp4", 0, 64)).shape == (2, 3, 0)
    assert torch.equal(
        mx.linear(x[0, :, :0], weights("mxfp4", 5, 0), torch.ones(5)), torch.ones(3, 5)
    )
    assert not mx.grouped_linear(x[0], weights("mxfp4", 0, 5, 64), torch.zeros(0).long()).any()
    assert mx.linear(x.half(), w).dtype == torch.float16
    assert mx.linear(mx.quantize(x, "mxfp8"), w).dtype == torch.bfloat16
    assert_identical(
        mx.linear(mx.prepare(mx.quantize(x, "mxfp8")), w), mx.linear(mx.quantize(x, "mxfp8"), w)
    )


def test_a_bias_of_any_kind():
    w, x, bias = weights("mxfp4", 5, 64), torch.randn(3, 64), torch.randn(10)
    expected = mx.linear(x, w, bias[::2].contiguous(), out=torch.empty(3, 5))
    for same in (bias[::2], torch.nn.Parameter(bias[::2].contiguous()), bias[::2].contiguous()):
        result = mx.linear(x, w, same)
        assert torch.equal(result, expected) and result.requires_grad == same.requires_grad
    for wrong in (torch.ones(4), torch.ones(1, 5), torch.ones(5).int(), torch.ones(5).to("meta")):
        with pytest.raises((TypeError, ValueError), match="bias"):
            mx.linear(x, w, wrong)


def test_strided_and_overlapping_arguments(backend):
    w, x = weights("mxfp4", 64, 64), torch.randn(64, 300).T
    expected = mx.linear(x.contiguous(), w)
    assert_identical(mx.linear(x, w), expected)
    assert_identical(mx.linear(x, w, out=torch.empty(64, 300).T), expected)
    x = x.contiguous()
    assert_identical(mx.linear(x, w, out=x), expected)


X, W, STACK = (
    torch.ones(4, 64),
    mx.quantize(torch.ones(8, 64), "mxfp4"),
    mx.quantize(torch.ones(2, 8, 64), "mxfp4"),
)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: mx.linear(X[:, :32], W), ValueError, r"x has shape \[4, 32\].*\[8, 64\]"),
        (lambda: mx.linear(X, X), TypeError, "w is a Tensor"),
        (lambda: mx.linear(X, STACK), ValueError, r"w has shape \[2, 8, 64\].*\[N, K\]"),
        (lambda: mx.linear(X.int(), W), TypeError, "x is torch.int32"),
        (lambda: mx.linear(X.to("meta"), W), ValueError, "w is on cpu, but x is on meta"),
        (lambda: mx.linear(X, W, torch.ones(7)), ValueError, r"bias has shape \[7\].*\[8\]"),
        (lambda: mx.linear(X, W, out=X), ValueError, r"out has shape \[4, 64\].*\[4, 8\]"),
        (
            lambda: mx.linear(X, W, out=torch.ones(4, 8), out_dtype=torch.half),
            TypeError,
            "out is torch.float32.*float16",
        ),
        (lambda: mx.linear(X, W, activation_format="int8"), ValueError, "'int8'.*mxint8"),
        (lambda: mx.linear(X, W, activation_format="fp8_b128"), ValueError, "use fp8_g128"),
        (lambda: mx.grouped_linear(X, STACK, torch.tensor([3, 2])), ValueError, "2 follows 3"),
        (
            lambda: mx.grouped_linear(X, STACK, torch.tensor([3, 5])),
            ValueError,
            "offsets holds 5, outside 0 to 4",
        ),
        (
            lambda: mx.grouped_linear(X, STACK, torch.tensor([-1, 4])),
            ValueError,
            "offsets holds -1",
        ),
        (
            lambda: mx.grouped_linear(X, STACK, torch.tensor([0, 2, 4])),
            ValueError,
            r"offsets has shape \[3\].*\[2\]",
        ),
        (
            lambda: mx.grouped_linear(X, STACK, torch.tensor([2.0, 4.0])),
            TypeError,
            "offsets is torch.float32",
        ),
        (
            lambda: mx.masked_linear(X.view(2, 2, 64), STACK, torch.tensor([1, 3])),
            ValueError,
            "counts holds 3, outside 0 to 2",
        ),
        (
            lambda: mx.masked_linear(X.view(4, 1, 64), STACK, torch.tensor([1, 1])),
            ValueError,
            r"x has shape \[4, 1, 64\].*\[2, 1, 64\]",
        ),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_an_output_that_overlaps_through_another_storage():
    memory, w = torch.randn(40000, 64).numpy(), weights("mxfp4", 64, 64)
    x, out = torch.from_numpy(memory[:-200]), torch.from_numpy(memory[200:])
    expected = mx.linear(x, w)
    assert_identical(mx.linear(x, w, out=out), expected)
