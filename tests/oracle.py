"""What the tests compare with: ml_dtypes for elements, NumPy for bits, and float64 for sums."""

import math

import ml_dtypes
import numpy as np
import torch

import microscale as mx

# Written out again from the specifications, and not taken from the package.
# Each is the element's type (None: int8 / 64, or int4 / 4), its bits, and the block's length.
SPECS = {
    "mxfp8_e4m3": (ml_dtypes.float8_e4m3fn, 8, 32),
    "mxfp8_e5m2": (ml_dtypes.float8_e5m2, 8, 32),
    "mxfp6_e2m3": (ml_dtypes.float6_e2m3fn, 6, 32),
    "mxfp6_e3m2": (ml_dtypes.float6_e3m2fn, 6, 32),
    "mxfp4": (ml_dtypes.float4_e2m1fn, 4, 32),
    "mxint8": (None, 8, 32),
    "nvfp4": (ml_dtypes.float4_e2m1fn, 4, 16),
    "fp8_g128": (ml_dtypes.float8_e4m3fn, 8, 128),
    "fp8_b128": (ml_dtypes.float8_e4m3fn, 8, 128),
    "fp4_g32": (ml_dtypes.float4_e2m1fn, 4, 32),
    "fp4_g128": (ml_dtypes.float4_e2m1fn, 4, 128),
    "int8_g32": (None, 8, 32),
    "int4_g32": (None, 4, 32),
}
ALL = list(SPECS)
MX = [name for name in ALL if name.startswith("mx")]
ROW_WISE = [name for name in ALL if name != "fp8_b128"]
MX_RULES = ["floor", "ceil", "even", "rceil", "search"]
DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def element_values(format, codes):
    kind, bits, _ = SPECS[format]
    codes = np.asarray(codes, np.uint8)
    if kind is None:
        return codes.view(np.int8 if bits == 8 else ml_dtypes.int4).astype(float) / 2 ** (bits - 2)
    return codes.view(kind).astype(np.float64)


def magnitudes(format):
    values = element_values(format, np.arange(1 << (SPECS[format][1] - 1)))
    return values[np.isfinite(values)]


def nearest_elements(format, values):
    largest = magnitudes(format)[-1]
    values = np.clip(values, -largest, largest)
    kind, bits, _ = SPECS[format]
    if kind is None:
        return np.rint(values * 2 ** (bits - 2)) / 2 ** (bits - 2) + 0.0
    return values.astype(kind).astype(np.float64)


def pack(format, codes):
    bits = np.unpackbits(np.asarray(codes, np.uint8)[..., None], axis=-1, bitorder="little")
    stream = bits[..., : SPECS[format][1]].reshape(*bits.shape[:-2], -1)
    return torch.from_numpy(np.packbits(stream, axis=-1, bitorder="little"))


def exact_values(q):
    """The tensor's values in float64, decoded without the package."""
    _, width, block = SPECS[q.format]
    bits = np.unpackbits(q.codes.numpy(), axis=-1, bitorder="little")
    bits = bits.reshape(*bits.shape[:-1], bits.shape[-1] // width, width)
    elements = element_values(q.format, np.packbits(bits, axis=-1, bitorder="little")[..., 0])
    scales = q.scales.numpy()
    if q.format in MX:
        scales = np.where(scales == 255, np.nan, np.exp2(scales - 127.0))
    elif q.format == "nvfp4":
        scales = element_values("mxfp8_e4m3", scales) * q.global_scale.double().numpy()
    elif q.format == "fp8_b128":
        scales = scales.repeat(128, axis=-2)[..., : q.shape[-2], :]
    return torch.from_numpy(elements * scales.repeat(block, axis=-1))[..., : q.shape[-1]]


def rounded(x, activation_format):
    """The activations that a matmul should use, in float64."""
    if activation_format is None:
        return x.double()
    with mx.use_backend("reference"):
        return exact_values(mx.quantize(x[..., None, :], activation_format))[..., 0, :]


def assert_matmul(result, x, w, bias=None, random=True):
    """Within float32 accumulation of x @ w.T, which are float64.

    A sum of K terms, in any order, errs by at most K * 2^-24 of the sum of their magnitudes. With
    random terms the roundings partly cancel, so only sqrt(K) are allowed. Scales take 4 more.
    """
    expected, magnitude = x @ w.T, x.abs() @ w.abs().T
    if bias is not None:
        expected, magnitude = expected + bias.double(), magnitude + bias.double().abs()
    allowed = (x.shape[-1] ** (0.5 if random else 1) + 4) * 2.0**-24 * magnitude
    if result.dtype != torch.float32:
        info = torch.finfo(result.dtype)
        allowed = allowed + (expected.abs() + allowed + info.smallest_normal) * info.eps / 2
    assert result.shape == expected.shape
    excess = (result.double() - expected).abs() - allowed
    assert (excess <= 0).all(), f"off by {excess.max()} more than rounding allows"


def assert_identical(a, b):
    """Equal bit for bit, except that any NaN is as good as another."""
    torch.testing.assert_close(a, b, rtol=0, atol=0, equal_nan=True)
    if a.is_floating_point():
        assert torch.equal(a.signbit() | a.isnan(), b.signbit() | b.isnan())


def assert_same_bytes(a, b):
    assert (a.format, a.shape) == (b.format, b.shape)
    assert_identical(a.codes, b.codes)
    assert_identical(a.scales, b.scales)
    if a.format == "nvfp4":
        assert_identical(a.global_scale, b.global_scale)


def sqnr(exact, approximate):
    exact = exact.double()
    return 20 * math.log10(exact.norm() / (exact - approximate.double()).norm())


def activation(both, gate, gate_alpha=1.702, gate_limit=7):
    """Each gate as the models that use it define it."""
    if gate == "relu2":
        return both.clamp(min=0) ** 2
    g, up = both.chunk(2, dim=-1)
    if gate == "gelu":
        return g * torch.erfc(-g / math.sqrt(2)) / 2 * up
    if gate == "gelu_tanh":
        return g * (1 + torch.tanh(math.sqrt(2 / math.pi) * (g + 0.044715 * g**3))) / 2 * up
    if gate == "silu":
        return g / (1 + torch.exp(-g)) * up
    capped, up = g.clamp(max=gate_limit), up.clamp(-gate_limit, gate_limit)
    if gate == "clamp_then_silu":
        return capped / (1 + torch.exp(-capped)) * up
    if gate == "silu_then_clamp":
        return (g / (1 + torch.exp(-g))).clamp(max=gate_limit) * up
    assert gate == "clamped_swiglu"
    return capped / (1 + torch.exp(-gate_alpha * capped)) * (up + 1)


def expert_layer(
    x,
    gate_up,
    down,
    ids,
    weights,
    gate="silu",
    biases=(None, None),
    activation_format=None,
    **constants,
):
    """A token at a time, in float64, in a way that autograd can follow."""
    rows = []
    for token in range(len(x)):
        total = x[token] * 0
        for expert, weight in zip(ids[token].tolist(), weights[token], strict=True):
            if expert < 0:
                continue
            both = gate_up[expert] @ x[token] + (0 if biases[0] is None else biases[0][expert])
            inner = activation(both, gate, **constants)
            inner = (
                inner if activation_format is None else rounded(inner.float(), activation_format)
            )
            total = total + weight * (
                down[expert] @ inner + (0 if biases[1] is None else biases[1][expert])
            )
        rows.append(total)
    return torch.stack(rows)
