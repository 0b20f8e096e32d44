import math
from fractions import Fraction

import gfloat
import gfloat.formats
import ml_dtypes
import numpy as np
import oracle
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from oracle import ALL, DTYPES, MX, MX_RULES, SPECS, assert_identical, assert_same_bytes

import microscale as mx
from microscale.formats import FORMATS

FORMATS_AND_RULES = [(name, rule) for name in ALL for rule in FORMATS[name].rules]


def round_trip(x, format, rule=None):
    return mx.dequantize(mx.quantize(x, format, rule))


@pytest.mark.parametrize("format", MX)
def test_every_code_under_every_scale_byte(backend, format):
    codes = np.resize(np.arange(1 << SPECS[format][1]), (256, 256))
    scales = torch.arange(256, dtype=torch.uint8)[:, None].expand(256, 8)
    q = mx.QuantizedTensor(format, oracle.pack(format, codes), scales)
    expected = oracle.exact_values(q).float()
    for dtype in DTYPES:
        assert_identical(mx.dequantize(q, dtype), expected.to(dtype))
    assert_same_bytes(mx.prepare(q), q)


def test_every_nvfp4_code_under_every_scale_byte(backend):
    codes = oracle.pack("nvfp4", np.resize(np.arange(16), (256, 16)))
    scales = torch.arange(256, dtype=torch.uint8)[:, None]
    q = mx.QuantizedTensor("nvfp4", codes, scales, global_scale=torch.tensor(0.3))
    assert_identical(mx.dequantize(q), oracle.exact_values(q).float())


@pytest.mark.parametrize("format", MX)
@pytest.mark.parametrize("exponent", [0, -110, 100])
def test_every_tie_and_its_neighbours(backend, format, exponent):
    ladder = oracle.magnitudes(format)
    ties = np.append((ladder[:-1] + ladder[1:]) / 2, ladder).astype(np.float32)
    near = np.concatenate([ties, np.nextafter(ties, np.inf), np.nextafter(ties, 0)])
    x = torch.zeros(2 * len(near), 32)
    x[:, 0] = ladder[-1]  # pins the scale
    x[:, 17] = torch.from_numpy(np.append(near, -near))
    x *= 2.0**exponent
    expected = oracle.nearest_elements(format, x.double().numpy() / 2.0**exponent) * 2.0**exponent
    assert_identical(round_trip(x, format, "floor"), torch.from_numpy(expected).float())


@pytest.mark.parametrize("rule", ["floor", "rceil"])
def test_every_bfloat16_gives_the_bytes_of_its_float32(variant, rule):
    """bfloat16 has a path of its own. Each value is met at each distance below a block's top."""
    magnitudes = torch.arange(0x7F80, dtype=torch.int16).view(torch.bfloat16).view(-1, 16)
    for distance in (0, 1, 2, 3, 4, 5, 9):
        x = torch.cat([magnitudes, -magnitudes.flip(1)], 1)
        x[:, 5] = (x[:, 15].float() * 2**distance).clamp(max=torch.finfo(x.dtype).max)
        assert_same_bytes(mx.quantize(x, "mxfp4", rule), mx.quantize(x.float(), "mxfp4", rule))


def test_mxfp4_ties_go_to_even(backend):
    x = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 6])
    assert round_trip(x, "mxfp4").tolist() == [0, 1, 1, 2, 2, 4, 4, 6]


@pytest.mark.parametrize("format", MX)
def test_floor_agrees_with_gfloat(backend, format):
    info = {
        "mxfp8_e4m3": gfloat.formats.format_info_mxfp8_e4m3,
        "mxfp8_e5m2": gfloat.formats.format_info_mxfp8_e5m2,
        "mxfp6_e2m3": gfloat.formats.format_info_mxfp6_e2m3,
        "mxfp6_e3m2": gfloat.formats.format_info_mxfp6_e3m2,
        "mxfp4": gfloat.formats.format_info_mxfp4_e2m1,
        "mxint8": gfloat.formats.format_info_mxint8,
    }[format]
    x = torch.randn(40, 32) * torch.logspace(-36, 36, 40)[:, None]
    for row, ours in zip(x.double().numpy(), round_trip(x, format, "floor"), strict=True):
        theirs = gfloat.quantize_block(info, row, gfloat.compute_scale_amax)
        if format == "mxint8":  # gfloat uses -128 too, and we stop at -127
            theirs = np.maximum(theirs, -127 / 64 * 2.0 ** math.floor(math.log2(abs(row).max())))
        assert ours.tolist() == theirs.tolist()


def exact_scale_byte(format, rule, amax):
    ladder = oracle.magnitudes(format)
    largest, a = Fraction(ladder[-1]), Fraction(amax)
    emax = math.frexp(largest)[1] - 1
    floor = math.frexp(amax)[1] - 1
    if rule == "ceil":
        floor += a > Fraction(2) ** floor
    elif rule == "even":
        last_step = Fraction(ladder[-1] - ladder[-2]) / 2**emax
        floor += a / Fraction(2) ** floor >= 2 - last_step / 2
    elif rule == "rceil":
        floor += a > largest * Fraction(2) ** (floor - emax)
    return min(max(floor - emax, -127), 127 - emax) + 127


@pytest.mark.parametrize("format", MX)
@pytest.mark.parametrize("rule", ["floor", "ceil", "even", "rceil"])
def test_scale_rules_at_their_thresholds(backend, format, rule):
    significands = torch.tensor([1, 1.5, 1.75, 1.875, 1.9375, 127 / 64, 255 / 128])
    exponents = torch.tensor([-149, -135, -128, -127, -126, -125, -120, -1, 0, 9, 126, 127])
    edges = (significands[:, None].double() * 2.0 ** exponents.double()).float().flatten()
    amax = torch.cat([edges, edges.nextafter(edges * 2), edges.nextafter(edges / 2)])
    amax = amax[amax > 0]
    scales = mx.quantize(-amax[:, None], format, rule).scales[:, 0]
    assert scales.tolist() == [exact_scale_byte(format, rule, a) for a in amax.tolist()]


@pytest.mark.parametrize("format", MX)
def test_scales_of_long_rows_in_every_binade(variant, format):
    """Sixteen blocks with no extreme among them have their scales chosen together."""
    significands = torch.tensor([1, 1.5, 1.75, 1.875, 1.9375, 127 / 64, 255 / 128, 1.3])
    edges = significands * 2.0 ** torch.arange(-126.0, 128.0)[:, None]
    amax = torch.cat([edges, edges.nextafter(edges * 2), edges.nextafter(edges / 2), edges], 1)
    x = torch.rand(*amax.shape, 32).scatter_(2, torch.randint(32, (*amax.shape, 1)), -1)
    x = (x * amax[..., None]).flatten(1)
    for rule in ["floor", "ceil", "even", "rceil"]:
        for values in (x, x.bfloat16(), x[112:140].half()):
            with mx.use_backend("reference"):
                expected = mx.quantize(values, format, rule)
            assert_same_bytes(mx.quantize(values, format, rule), expected)


def test_scales_do_not_come_from_log2(backend):
    x = torch.tensor([1024.0]).nextafter(torch.zeros(1))
    assert mx.quantize(x, "mxfp4", "floor").scales.item() == 134


@pytest.mark.parametrize("format", MX)
def test_search_finds_the_best_neighbour_of_floor(backend, format):
    x = torch.randn(300, 32) ** 3
    floor = mx.quantize(x, format, "floor").scales.double().numpy() - 127
    values = x.double().numpy()
    errors = [
        ((oracle.nearest_elements(format, values / scale) * scale - values) ** 2).sum(-1)
        for scale in (2 ** (floor + step) for step in (-1, 0, 1))
    ]
    ours = ((round_trip(x, format, "search").double().numpy() - values) ** 2).sum(-1)
    np.testing.assert_allclose(ours, np.min(errors, axis=0), rtol=1e-6)


def test_nvfp4_follows_its_recipe(backend):
    x = torch.randn(2, 5, 64) * torch.tensor([1.0, 300.0])[:, None, None]
    q = mx.quantize(x, "nvfp4")
    blocks = x.numpy().reshape(2, 5, 4, 16)
    g = abs(blocks).max(axis=(1, 2, 3), keepdims=True) / np.float32(6 * 448)
    s = (abs(blocks).max(-1, keepdims=True) / (6 * g)).astype(ml_dtypes.float8_e4m3fn)
    elements = oracle.nearest_elements("nvfp4", blocks / (s.astype(np.float32) * g))
    assert_identical(q.global_scale, torch.from_numpy(g[..., 0]))
    assert_identical(q.scales, torch.from_numpy(s.view(np.uint8)[..., 0]))
    expected = (elements * s.astype(np.float64) * g).reshape(x.shape)
    assert_identical(mx.dequantize(q), torch.from_numpy(expected).float())


def test_nvfp4_search_takes_four_where_it_fits_better(backend):
    x = torch.tensor([[6.0, 4.0, 0.5] + [0.0] * 13, [4.0, 3.0, 3.0] + [0.0] * 13])
    assert_identical(round_trip(x, "nvfp4", "search"), x)
    assert not torch.equal(round_trip(x, "nvfp4"), x)


@pytest.mark.parametrize("format", [name for name in ALL if name not in (*MX, "nvfp4")])
def test_float32_scales(backend, format):
    x, block = torch.randn(256, 256), SPECS[format][2]
    rows = 128 if format == "fp8_b128" else 1
    amax = x.abs().view(-1, rows, 256 // block, block).amax((1, 3))
    scales = amax / oracle.magnitudes(format)[-1]
    q = mx.quantize(x, format)
    assert_identical(q.scales, scales)
    spread = scales.repeat_interleave(rows, 0).repeat_interleave(block, 1)
    elements = torch.from_numpy(oracle.nearest_elements(format, (x / spread).numpy()))
    assert_identical(mx.dequantize(q), elements.float() * spread)
    assert_identical(
        mx.quantize(x, format, "rceil").scales, scales.double().log2().ceil().exp2().float()
    )


def test_byte_layout(backend):
    fp4 = mx.quantize(torch.tensor([0.5, 6.0, -1.0, -0.0]), "mxfp4")
    assert (fp4.codes.tolist(), fp4.scales.tolist()) == ([0x71, 0x8A] + [0] * 14, [127])
    fp6 = mx.quantize(torch.tensor([1 / 8, 2 / 8, 3 / 8, 4 / 8, 7.5]), "mxfp6")
    assert fp6.codes[:4].tolist() == [0x81, 0x30, 0x10, 0x1F]
    assert mx.prepare(mx.quantize(torch.ones(64, 64), "mxfp6")).nbytes == 64 * 64 * 6.25 / 8


@pytest.mark.parametrize(("format", "rule"), FORMATS_AND_RULES)
def test_extreme_blocks(backend, format, rule):
    zeros = mx.quantize(torch.zeros(2, 128), format, rule)
    assert_identical(mx.dequantize(zeros), torch.zeros(2, 128))
    if format in MX:
        assert not zeros.scales.any()

    small = torch.randn(130, 256) * 1e-5
    small[:128, :128] = 0
    values = round_trip(small, format, rule)
    assert not values[:128, :128].any() and oracle.sqnr(small, values) > 12

    for dtype in DTYPES:
        huge = torch.full((1, 128), torch.finfo(dtype).max, dtype=dtype)
        values = round_trip(huge, format, rule)
        assert values.isfinite().all() and (values >= huge.float() / 2).all()

    tiny = torch.full((1, 32), 2.0**-126)
    torch.testing.assert_close(
        round_trip(tiny, format, rule), tiny, atol=0, rtol=1e-3 if format == "nvfp4" else 0
    )


@pytest.mark.parametrize(("format", "rule"), FORMATS_AND_RULES)
@pytest.mark.parametrize("poison", [math.nan, -math.inf])
def test_a_nan_or_infinity_spoils_only_its_block(backend, format, rule, poison):
    block = SPECS[format][2]
    x = torch.randn(1, 3 * block)
    x[0, block : 2 * block] = 0
    expected = round_trip(x, format, rule)
    expected[0, block : 2 * block] = math.nan
    x[0, block + 3], x[0, block + 4] = poison, 1e30
    assert_identical(round_trip(x, format, rule), expected)


@pytest.mark.parametrize("format", ALL)
def test_strides_do_not_matter(backend, format):
    wide = torch.randn(40, 200)
    for view in (wide[:, 7:135], wide.T, wide[::2, ::3], wide[:1].expand(5, 200)):
        assert_same_bytes(mx.quantize(view, format), mx.quantize(view.clone().contiguous(), format))


@pytest.mark.parametrize("format", ALL)
@pytest.mark.parametrize("columns", [1, 33, 96, 2880])
def test_tails_are_padded_with_zeros(backend, format, columns):
    x = torch.randn(3, columns)
    q, padded = (
        mx.quantize(x, format),
        mx.quantize(torch.nn.functional.pad(x, (0, -columns % SPECS[format][2])), format),
    )
    assert q.shape == x.shape
    assert_identical(q.codes, padded.codes)
    assert_identical(mx.dequantize(q), mx.dequantize(padded)[:, :columns])


@pytest.mark.parametrize("format", ALL)
@pytest.mark.parametrize("shape", [(0, 64), (4, 0), (0, 3, 32), (2, 0, 32), (0, 0)])
def test_empty_tensors(backend, format, shape):
    q = mx.quantize(torch.empty(shape), format)
    assert mx.dequantize(q).shape == mx.dequantize(mx.prepare(q)).shape == shape


@pytest.mark.parametrize(("format", "limit"), [*((name, 0.002) for name in MX), ("nvfp4", 0.003)])
def test_ggml_limits(backend, format, limit):
    n, rule = 4096, None if format == "nvfp4" else "floor"
    a, b = (0.1 + 2 * torch.cos(torch.arange(n) + offset) for offset in (0.0, 1.0))
    assert (round_trip(a, format, rule) - a).norm() / n < limit
    w = mx.quantize(a[None], format, rule)
    dot = mx.linear(b, w, activation_format="mxint8")
    assert abs(dot.item() - a.double() @ b.double()) / n < 10 * limit


@pytest.mark.parametrize(
    ("format", "rule", "published"),
    [
        ("mxfp8", None, 31.48),
        ("mxfp8", "floor", 30.67),
        ("mxfp4", None, 19.02),
        ("mxfp4", "floor", 18.79),
        ("nvfp4", None, 20.44),
    ],
)
def test_published_sqnr(format, rule, published):
    x = torch.randn(1024, 1024).bfloat16()
    assert oracle.sqnr(x, round_trip(x, format, rule)) == pytest.approx(published, abs=0.05)


@given(
    shape=st.lists(st.integers(1, 5), min_size=1, max_size=2),
    columns=st.integers(1, 700),
    choice=st.sampled_from(FORMATS_AND_RULES),
    dtype=st.sampled_from(DTYPES),
    seed=st.integers(0, 2**32),
    spread=st.sampled_from([1, 8, 256]),
)
def test_random_bits_give_the_reference_bytes(kernels, shape, columns, choice, dtype, seed, spread):
    torch.manual_seed(seed)
    size = (*shape, columns)
    exponents = (torch.randint(256, (*shape, 1)) + torch.randint(spread, size)) % 256
    bits = torch.randint(2, size) << 31 | exponents << 23 | torch.randint(1 << 23, size)
    x = bits.to(torch.int32).view(torch.float32).to(dtype)
    q = mx.quantize(x, *choice)
    with mx.use_backend("reference"):
        assert_same_bytes(q, mx.quantize(x, *choice))
        expected = mx.dequantize(q, dtype)
    assert_identical(mx.dequantize(mx.prepare(q), dtype), expected)


@given(format=st.sampled_from(MX), rule=st.sampled_from(MX_RULES[:4]), seed=st.integers(0, 2**32))
def test_rounding_is_symmetric_scales_by_two_and_settles(format, rule, seed):
    torch.manual_seed(seed)
    x = torch.randn(4, 96) ** 3
    values = round_trip(x, format, rule)
    assert torch.equal(round_trip(-x, format, rule), -values)
    assert torch.equal(round_trip(x * 2.0**40, format, rule), values * 2.0**40)
    assert torch.equal(round_trip(values, format, "rceil"), values)


@pytest.mark.parametrize("format", ["mxfp6", "nvfp4", "fp8_b128"])
def test_long_rows_and_many_threads_give_the_same_bytes(format):
    x = torch.randn(2, 130, 1100)
    with mx.use_backend("reference"):
        expected = mx.quantize(x, format)
    for threads in (1, 5):
        torch.set_num_threads(threads)
        assert_same_bytes(mx.quantize(x, format), expected)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: mx.quantize(x, "int4"), ValueError, "'int4'.*mxfp8, mxfp6.*nvfp4.*fp4_g128"),
        (lambda x: mx.quantize(x, "mxfp4", "round"), ValueError, "'round'.*floor, ceil, even"),
        (lambda x: mx.quantize(x, "nvfp4", "floor"), ValueError, "nvfp4.*amax, search"),
        (lambda x: mx.quantize(x.double(), "mxfp4"), TypeError, "x is torch.float64.*float32"),
        (lambda x: mx.quantize(x.numpy(), "mxfp4"), TypeError, "x is a ndarray"),
        (lambda x: mx.quantize(x[0], "mxfp4"), ValueError, r"x has shape \[\]"),
        (lambda x: mx.quantize(x, "fp8_b128"), ValueError, "2 or more axes"),
        (lambda x: mx.dequantize(x), TypeError, "q is a Tensor.*QuantizedTensor"),
        (
            lambda x: mx.dequantize(mx.quantize(x, "mxfp4"), torch.int8),
            TypeError,
            "dtype is torch.int8",
        ),
        (lambda x: mx.use_backend("gpu").__enter__(), ValueError, "'gpu'.*reference, cpu"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call(torch.ones(32))


def test_names_ignore_case():
    assert mx.quantize(torch.ones(32), "MXFP8", "Floor").format == "mxfp8_e4m3"
