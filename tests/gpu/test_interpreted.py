"""Tests other GPUs' main loops, unknown formats, bad indices and autotuning."""

import oracle
import pytest
import torch
import triton
from oracle import assert_matmul, exact_values
from tiny_models import assert_same_logits, tiny, twin
from torch.utils._python_dispatch import TorchDispatchMode

import microscale as mx
from microscale.backends import triton as gpu
from microscale.backends.interface import Experts, Groups
from microscale.backends.triton import autotune, heuristics, runtime
from microscale.formats import E2M1, E2M3, E4M3, FORMATS, INT4, INT8, Element, Format
from microscale.numerics.gates import Gate
from microscale.tensor import empty_quantized, from_storage, storage


@pytest.fixture(autouse=True)
def on_triton():
    with mx.use_backend("triton"):
        yield


@pytest.fixture
def plans(monkeypatch):
    seen, launch = [], runtime.launch

    def watch(*arguments, **options):
        seen.extend([options["PLAN"]] if "PLAN" in options else [])
        launch(*arguments, **options)

    monkeypatch.setattr(runtime, "launch", watch)
    return seen


@pytest.mark.parametrize(
    ("target", "x_format", "w_format", "k", "mainloop"),
    [
        ("sm_80", "fp8_g128", "fp4_g32", 300, "bf16"),
        ("sm_90", "fp8_g128", "fp4_g32", 300, "fp8"),
        ("sm_90", "fp8_g128", "mxfp4", 300, "folded"),
        ("sm_100", "fp8_g128", "mxfp4", 300, "fp8"),
        ("sm_100", "mxfp8", "mxfp4", 300, "block_scaled"),
        ("sm_100", "mxfp4", "mxfp4", 512, "block_scaled"),
        ("sm_100", "mxfp4", "mxfp4", 300, "bf16"),
        ("sm_100", "mxfp8", "mxfp6", 300, "bf16"),
        ("sm_100", "fp8_g128", "int4_g32", 96, "bf16"),
        ("gfx950", "mxfp8_e5m2", "mxfp8", 300, "block_scaled"),
        ("gfx950", "mxfp8", "mxfp4", 2048, "block_scaled"),
    ],
)
def test_each_gpus_mainloop(monkeypatch, plans, target, x_format, w_format, k, mainloop):
    monkeypatch.setattr(runtime, "interpreted_target", runtime.GpuTarget(target))
    with mx.use_backend("reference"):
        x, w = (
            mx.quantize(torch.randn(21, k), x_format),
            mx.quantize(torch.randn(2, 40, k), w_format),
        )
    w, values, bias = mx.prepare(w), exact_values(w), torch.randn(40)
    assert_matmul(
        mx.linear(x[:3], w[1], bias, out_dtype=torch.float32), exact_values(x)[:3], values[1], bias
    )
    result = mx.grouped_linear(x, w, torch.tensor([2, 21]), out_dtype=torch.float32)
    assert_matmul(result[:2], exact_values(x)[:2], values[0])
    assert_matmul(result[2:], exact_values(x)[2:], values[1])
    assert {plan.mainloop for plan in plans} == {mainloop}


@pytest.mark.parametrize("format", ["mxfp4", "mxfp6_e2m3", "fp8_b128"])
def test_tensors_prepared_by_one_backend_serve_the_others(format):
    x, w = torch.randn(2, 96), mx.quantize(torch.randn(130, 96), format)
    with mx.use_backend("cpu"):
        panels = mx.prepare(w)
    rows = mx.prepare(panels)
    assert_matmul(mx.linear(x, panels), x.double(), exact_values(w))
    with mx.use_backend("cpu"):
        assert_matmul(mx.linear(x, rows), x.double(), exact_values(w))
    oracle.assert_identical(mx.dequantize(rows[[129, 3]]), exact_values(w)[[129, 3]].float())


INT6 = Element(bits=6, mantissa_bits=4, min_exponent=0, largest=31 / 16, is_integer=True)
E3M4 = Element(bits=8, mantissa_bits=4, min_exponent=-2, largest=30.0)
E2M2 = Element(bits=5, mantissa_bits=2, min_exponent=0, largest=7.0)
E2M1_WITH_NAN = Element(bits=4, mantissa_bits=1, min_exponent=0, largest=4.0)


def test_only_tested_formats_are_supported():
    assert all(heuristics.supports(format) for format in FORMATS.values())
    assert heuristics.supports(Format("another_name", E2M1, "e8m0", 32, "floor"))
    for format in (
        Format("mxint4", INT4, "e8m0", 32, "rceil"),
        Format("mxfp4_16", E2M1, "e8m0", 16, "even"),
        Format("mxfp8_128", E4M3, "e8m0", 128, "rceil"),
        Format("mxfp4_2d", E2M1, "e8m0", 32, "even", block_rows=32),
        Format("nvint8", INT8, "e4m3", 16, "amax"),
        Format("fp6_g32", E2M3, "float32", 32, "amax"),
    ):
        assert not heuristics.supports(format), format.name


@pytest.mark.parametrize("element", [INT6, E3M4, E2M2, E2M1_WITH_NAN])
def test_kernels_refuse_an_element_that_they_would_get_wrong(element):
    format, x = Format("new", element, "e8m0", 32, "floor"), torch.ones(2, 32)
    q = empty_quantized(format, x)
    for call in (
        lambda: gpu.quantize(x, format, "floor"),
        lambda: gpu.dequantize(q, torch.float32),
        lambda: gpu.matmul(x, q, Groups(), None, None, torch.empty(2, 2)),
    ):
        with pytest.raises(triton.TritonError, match="needs"):
            call()


def guarded(rows, columns):
    """A matrix of ones, and the memory around it, which is NaN."""
    memory = torch.full((rows + 400, columns), torch.nan)
    return memory[200:-200].fill_(1), memory


@pytest.mark.parametrize(
    "bounds", [[5, 2, 90], [-7, 2**40, 3], [-(2**63), 2**63 - 1, 2**63 - 1], [12, 0, 12]]
)
@pytest.mark.parametrize("kind", ["ends", "counts"])
def test_any_offsets_or_counts_stay_inside_the_tensors(bounds, kind):
    """The backend is called directly, since on a CPU the ops would refuse these."""
    (x, _), (out, memory) = guarded(12, 32), guarded(12, 8)
    w = mx.quantize(torch.ones(3, 8, 32), "mxfp4")
    gpu.matmul(x, w, Groups(**{kind: torch.tensor(bounds)}), None, None, out)
    assert ((out == 1) | (out == 32)).all() and (out == 32).any()
    assert memory[:200].isnan().all() and memory[-200:].isnan().all()


def layer():
    gate_up, down = (
        mx.prepare(mx.quantize(torch.randn(2, *s), "mxfp4")) for s in ((64, 32), (32, 32))
    )
    return Experts(gate_up, down, None, None, Gate("silu"))


def test_expert_ids_out_of_range_are_skipped():
    x, experts, weights, out = torch.randn(2, 32), layer(), torch.rand(2, 3), torch.empty(2, 32)
    gpu.moe(x, experts, torch.tensor([[1, 2, -9], [2**40, 0, 1]]), weights, None, out)
    expected = mx.moe(x, *experts[:2], torch.tensor([[1, -1, -1], [-1, 0, 1]]), weights)
    assert torch.equal(out, expected)


def test_no_call_reads_a_value_back(monkeypatch):
    """On meta tensors anything that a CUDA graph could not capture raises an error."""

    def on_meta(w):
        own = storage(w)
        return from_storage(*own._replace(codes=own.codes.to("meta"), scales=own.scales.to("meta")))

    experts = layer()
    gate_up, down = map(on_meta, experts[:2])
    launches = []
    monkeypatch.setattr(
        runtime, "launch", lambda kernel, *arguments, **options: launches.append(kernel)
    )
    x, ids = torch.empty(4, 32, device="meta"), torch.empty(4, 2, dtype=torch.long, device="meta")

    class NothingOnTheHost(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            result = function(*arguments, **options or {})
            assert not torch.is_tensor(result) or result.is_meta or result.ndim == 0, function
            return result

    with NothingOnTheHost():
        for format in (None, *map(mx.formats.get_format, ("nvfp4", "fp8_g128"))):
            gpu.moe(
                x, experts._replace(gate_up=gate_up, down=down), ids, x[:, :2], format, x.clone()
            )
            for groups in (Groups(ends=ids[0]), Groups(counts=ids[0])):
                gpu.matmul(x, down, groups, None, format, x.clone())
    assert len(launches) > 15


def test_a_whole_model(tmp_path):
    model = tiny("gpt_oss", num_hidden_layers=1, num_local_experts=3)
    model.save_pretrained(tmp_path)
    packed = mx.load(tmp_path, "mxfp4_moe")
    assert "kernels: triton sm_90, interpreted" in mx.summary(packed)
    assert_same_logits(packed, twin(model, "mxfp4", "mxint8", "mxint8"))


def test_autotuning_is_opt_in_and_kept_on_disk(monkeypatch, tmp_path, plans):
    timed = []

    def prefer_wide_and_shallow(run, tile):
        timed.append(tile)
        return tile.stages - tile.block_n

    monkeypatch.setattr(autotune, "_time", prefer_wide_and_shallow)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    x, w = torch.randn(3, 64), mx.quantize(torch.randn(8, 64), "mxfp4")
    mx.linear(x, w)
    assert timed == [] and plans[-1].tile.block_n == heuristics._TILES["bf16"][0].block_n

    monkeypatch.setenv("MICROSCALE_AUTOTUNE", "1")
    assert_matmul(mx.linear(x, w), x.double(), exact_values(w))
    assert (plans[-1].tile.block_n, plans[-1].tile.stages) == (128, 2)
    (cached,) = tmp_path.glob("microscale/tiles/*")
    for damaged in (False, True):
        timed.clear(), autotune._best.clear()
        if damaged:
            cached.write_bytes(b"\xff")
        mx.linear(x, w)
        assert bool(timed) == damaged and plans[-1] == plans[1]
