"""The compiled kernels on a real GPU, against values decoded without the package, in float64."""

import pytest
import torch
import triton
import triton.language as tl
from oracle import ALL, assert_identical, exact_values

import microscale as mx
from microscale.compat import deep_gemm, mslk

GPU, K = "cuda", 384
F32 = torch.float32


def spread_out(*shape):
    """Blocks whose scales span 20 exponents, which is too many to fold."""
    exponents = torch.randint(-10, 10, (*shape[:-1], shape[-1] // 32)).repeat_interleave(32, -1)
    return torch.randn(shape) * 2.0**exponents


@pytest.mark.parametrize("format", ALL)
def test_every_tile_picks_out_each_weight(format):
    q = mx.quantize(spread_out(200, K), format)
    w, expected = mx.prepare(q.to(GPU)), exact_values(q).T
    assert_identical(mx.dequantize(w).cpu(), mx.dequantize(q))
    for rows in (12, 32, 64, K):
        parts = torch.eye(K, device=GPU).bfloat16().split(rows)
        found = torch.cat([mx.linear(x, w, out_dtype=F32) for x in parts]).cpu().double()
        torch.testing.assert_close(found, expected, rtol=2.0**-22, atol=0)


@pytest.mark.parametrize("format", ["mxfp4", "fp4_g32", "fp4_g128"])
@pytest.mark.parametrize("is_prepared", [True, False])
def test_every_fp8_tile_picks_out_each_weight(format, is_prepared):
    q = mx.quantize(torch.randn(200 * 128, K), format)  # These rows fill the GPU with wide tiles.
    w, expected = mx.prepare(q.to(GPU)) if is_prepared else q.to(GPU), exact_values(q).T
    for rows in (12, 32, 64):
        parts = [mx.quantize(x, "fp8_g128", "rceil") for x in torch.eye(K, device=GPU).split(rows)]
        found = torch.cat([mx.linear(x, w, out_dtype=F32) for x in parts]).cpu().double()
        torch.testing.assert_close(found, expected, rtol=2.0**-22, atol=0)


@pytest.mark.parametrize("format", ["mxfp4", "fp4_g32", "fp4_g128", "fp8_b128"])
@pytest.mark.parametrize(("values", "k"), [(torch.randn, K), (spread_out, K), (spread_out, 352)])
@pytest.mark.parametrize("is_prepared", [True, False])
def test_masked_groups_pick_out_each_weight(format, values, k, is_prepared):
    q, counts = mx.quantize(values(4, 200, k), format), [k, 0, 7, 70]
    x = mx.quantize(torch.eye(k, device=GPU).expand(4, -1, -1), "fp8_g128", "rceil")
    w = mx.prepare(q.to(GPU)) if is_prepared else q.to(GPU)
    out = torch.full((4, k, 200), 7.0, device=GPU)
    mx.masked_linear(x, w, torch.tensor(counts, device=GPU), out=out)
    for found, expected, count in zip(out.cpu().double(), exact_values(q).mT, counts, strict=True):
        torch.testing.assert_close(found[:count], expected[:count], rtol=2.0**-22, atol=0)
        assert (found[count:] == 7).all()


@pytest.mark.parametrize("bounds", [[5, 2, 90], [-7, 2**40, 3], [12, 0, 12]])
def test_any_offsets_or_counts_stay_inside_the_tensors(bounds):
    memory, bounds = torch.full((412, 128), 7.0, device=GPU), torch.tensor(bounds, device=GPU)
    x, out = (own[200:212].fill_(1) for own in (memory.clone(), memory))
    w = mx.prepare(mx.quantize(torch.ones(3, 128, 128, device=GPU), "mxfp4"))
    mx.grouped_linear(x, w, bounds, out=out)
    mx.masked_linear(x.view(3, 4, 128), w, bounds, out=out.view(3, 4, 128))
    assert ((out == 1) | (out == 128)).all() and (out == 128).any()
    assert (memory[:200] == 7).all() and (memory[212:] == 7).all()


@pytest.mark.parametrize("group", [32, 128])
def test_deep_gemms_calls(group):
    x, w = torch.randn(2, 128, 512, device=GPU), torch.randn(2, 64, 512, device=GPU)
    casts = (
        [deep_gemm.per_token_cast_to_fp8(rows, use_ue8m0=False) for rows in x],
        [deep_gemm.per_token_cast_to_fp4(rows, use_ue8m0=True, gran_k=group) for rows in w],
    )
    a, b = (tuple(map(torch.stack, zip(*cast, strict=True))) for cast in casts)
    dense, contiguous, masked = x.new_zeros(3, 2, 128, 64, dtype=torch.bfloat16)
    for index in range(2):
        deep_gemm.fp8_fp4_gemm_nt(casts[0][index], casts[1][index], dense[index])
    layout = torch.arange(256, device=GPU, dtype=torch.int32) // 128
    flat = tuple(part.flatten(0, 1) for part in a)
    deep_gemm.m_grouped_fp8_fp4_gemm_nt_contiguous(flat, b, contiguous.flatten(0, 1), layout)
    deep_gemm.m_grouped_fp8_fp4_gemm_nt_masked(a, b, masked, layout.new_full((2,), 128), 128)
    for found in (dense, contiguous, masked):
        assert deep_gemm.calc_diff(found, x.double() @ w.double().mT) < 0.01


def test_mslks_call():
    x, w = torch.randn(8, 256, device=GPU), mx.quantize(torch.randn(64, 256, device=GPU), "mxfp4")
    scales, codes = mslk.to_mxfp8(x)
    found = mslk.mx8mx4bf16(codes, w.codes, mslk.to_blocked(scales), mslk.to_blocked(w.scales))
    assert deep_gemm.calc_diff(found.cpu(), x.cpu().double() @ exact_values(w.to("cpu")).T) < 0.001


@pytest.mark.parametrize(
    ("format", "activations"), [("mxfp4", None), ("mxfp4", "fp8_g128"), ("fp4_g32", "fp8_g128")]
)
def test_the_tiles_that_autotuning_tries(format, activations, monkeypatch, tmp_path):
    from microscale.backends.triton import autotune

    q, eye = mx.quantize(torch.randn(1, 200, 1024), format), torch.eye(1024, device=GPU)[::64]
    x = mx.quantize(eye, activations, "rceil") if activations else eye.bfloat16()
    w, out, tiles = mx.prepare(q.to(GPU)), torch.empty(16, 200, device=GPU), []
    time_tile, expected = autotune._time, exact_values(q)[0].T[::64]

    def check_and_time(run, tile):
        tiles.append(tile)
        out.fill_(torch.nan)
        seconds = time_tile(run, tile)
        torch.testing.assert_close(out.cpu().double(), expected, rtol=2.0**-22, atol=0)
        return seconds

    monkeypatch.setattr(autotune, "_time", check_and_time)
    monkeypatch.setenv("MICROSCALE_AUTOTUNE", "1")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    mx.grouped_linear(x, w, torch.tensor([16], device=GPU), out=out)
    torch.testing.assert_close(out.cpu().double(), expected, rtol=2.0**-22, atol=0)
    (cached,) = tmp_path.glob("microscale/tiles/*")
    assert len(tiles) > 8 and cached.read_text() in map(repr, tiles)


@triton.jit
def _write_late(x, steps):
    """Lets the next kernel start, as other libraries' kernels may, and only later writes ones."""
    tl.extra.cuda.gdc_launch_dependents()
    value = 0.0
    for _ in range(steps):
        value = value * 0.5 + 0.5
    tl.store(x + tl.arange(0, 128), value)


def test_a_gemm_waits_for_the_kernel_before_it():
    if torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("older GPUs have no dependent launch")
    w = mx.prepare(mx.quantize(torch.ones(64, 128, device=GPU), "mxfp4"))
    for _ in range(3):  # The first round compiles, which hides any race.
        x = torch.zeros(1, 128, device=GPU, dtype=torch.bfloat16)
        _write_late[(1,)](x, 10_000_000)
        assert (mx.linear(x, w) == 128).all()
