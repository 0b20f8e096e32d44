"""Runs GEMMs with their inline PTX in an emulator, and with its portable twins, on every code."""

import oracle
import pytest
import torch
import triton.language as tl
from ptx_emulator import InlineAssembly
from triton.runtime.interpreter import InterpreterBuilder

import microscale as mx
from microscale.backends.triton import runtime
from microscale.backends.triton.kernels import fragments, nibbles

K = 128


@pytest.fixture(params=["portable", "packed along rows", "packed along columns"])
def emulator(request, monkeypatch):
    emulator = InlineAssembly("C" if request.param.endswith("rows") else "F")
    monkeypatch.setattr(InterpreterBuilder, "create_inline_asm", emulator)
    monkeypatch.setattr(runtime, "runs_ptx", request.param != "portable")
    with mx.use_backend("triton"):
        yield emulator


def every_byte():
    """Codes [256, K / 2], with every byte in every column."""
    return torch.stack([torch.randperm(256) for _ in range(K // 2)], 1).to(torch.uint8)


def multiplied_by_identity(w, x_format):
    x = torch.eye(K).bfloat16()
    return mx.linear(
        mx.quantize(x, x_format, "rceil") if x_format else x, w, out_dtype=torch.float32
    ).T


def test_each_routine_decodes_every_byte(emulator):
    codes, exponents = every_byte(), torch.randint(120, 130, (256, K // 32), dtype=torch.uint8)
    public = mx.QuantizedTensor("mxfp4", codes, exponents)
    halves = mx.prepare(mx.QuantizedTensor("fp4_g128", codes, torch.full((256, 1), 3.0)))
    for w in (public, mx.prepare(public), halves):
        for x_format in (None, "fp8_g128"):
            assert torch.equal(multiplied_by_identity(w, x_format), oracle.exact_values(w).float())
    for name in ("mxfp6_e2m3", "mxfp6_e3m2"):  # Each column has every code.
        sixes = torch.stack([torch.randperm(256) % 64 for _ in range(K)], 1).to(torch.uint8)
        w = mx.QuantizedTensor(name, oracle.pack(name, sixes), exponents)
        assert torch.equal(
            multiplied_by_identity(mx.prepare(w), None), oracle.exact_values(w).float()
        )
    routines = {
        value.value
        for module in (fragments, nibbles)
        for value in vars(module).values()
        if isinstance(value, tl.constexpr) and isinstance(value.value, str)
    }
    assert len(routines) == 8 and (routines <= emulator.seen) == runtime.runs_ptx


def test_fragments_take_every_scale_byte_in_bfloat16(emulator):
    """A row has one scale that varies, since a NaN or an infinity spreads along its row."""
    scales = torch.full((256, 4), 127, dtype=torch.uint8)
    scales[range(256), torch.randint(4, (256,))] = torch.arange(256).to(torch.uint8)
    w = mx.QuantizedTensor("mxfp4", every_byte(), scales)
    expected = torch.eye(K).double() @ oracle.exact_values(w).bfloat16().double().T
    result = multiplied_by_identity(mx.prepare(w), None)
    oracle.assert_identical(result + 0.0, expected.T.float() + 0.0)
    assert result[255].isnan().all()


def test_every_span_of_scales_folds_at_every_exponent(emulator, monkeypatch):
    least = torch.arange(256).clamp(max=240)[:, None]
    steps = torch.cat([torch.tensor([0, 11]).expand(256, 2), torch.randint(12, (256, 2))], 1)
    scales = (least + steps.gather(1, torch.rand(256, 4).argsort())).to(torch.uint8)
    codes = every_byte()
    codes[::5, 16:32] &= 0x88  # A block of zeros may have any finite scale.
    scales[::5, 1] = torch.randint(255, (52,), dtype=torch.uint8)
    w = mx.QuantizedTensor("mxfp4", codes, scales)
    monkeypatch.setattr("microscale.backends.triton.kernels.gemm.unfolded_mainloop", None)
    result = multiplied_by_identity(mx.prepare(w), "fp8_g128")
    assert torch.equal(result, oracle.exact_values(w).float())
