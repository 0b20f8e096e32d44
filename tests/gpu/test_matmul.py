"""Tests the paths that only the GPU's GEMMs have: split K, folded scales, and `moe`'s launches."""

import itertools
import pickle

import oracle
import pytest
import torch
from oracle import assert_identical, assert_matmul, assert_same_bytes, exact_values
from torch.utils._python_dispatch import TorchDispatchMode

import microscale as mx
from microscale.backends import find_layout
from microscale.backends import triton as gpu
from microscale.backends.interface import Experts, Groups
from microscale.backends.triton import layout, orders, runtime
from microscale.numerics.gates import Gate
from microscale.tensor import prepared_in, storage

F32 = torch.float32


@pytest.fixture(autouse=True)
def launches(monkeypatch):
    """The name and the grid of each launch."""
    seen, launch = [], runtime.launch

    def watch(kernel, grid, *arguments, **options):
        seen.append((kernel.fn.__name__.removesuffix("_kernel"), grid))
        launch(kernel, grid, *arguments, **options)

    monkeypatch.setattr(runtime, "launch", watch)
    with mx.use_backend("triton"):
        yield seen


def quantized(values, format="mxfp4"):
    with mx.use_backend("reference"):
        return mx.quantize(values, format)


def splits(launches):
    return [grid[1] for name, grid in launches if name == "gemm"]


def test_a_long_thin_gemm_splits_k(launches):
    x, bias = torch.randn(1, 2200).bfloat16(), torch.randn(8)  # The last two splits are empty.
    w = mx.prepare(quantized(torch.randn(8, 2200), "nvfp4"))
    assert_matmul(mx.linear(x, w, bias), x.double(), exact_values(w), bias)
    assert splits(launches) == [8]


@pytest.mark.parametrize(
    ("groups", "owners"),
    [
        (Groups(ends=torch.tensor([2, 2, 7])), [0, 0, 2, 2, 2, 2, 2, -1, -1]),
        (Groups(counts=torch.tensor([2, -5, 2**40])), [0, 0, -1, -1, -1, -1, 2, 2, 2]),
    ],
    ids=["contiguous", "masked"],
)
def test_groups_split_k_and_leave_other_rows_alone(launches, groups, owners):
    x = quantized(torch.randn(9, 1024), "fp8_g128")
    w, out = mx.prepare(quantized(torch.randn(3, 8, 1024))), torch.full((9, 8), 7.0)
    gpu.matmul(x, w, groups, None, None, out)
    assert splits(launches) == [4] and (out[torch.tensor(owners) < 0] == 7).all()
    for group in (0, 2):
        rows = torch.tensor(owners) == group
        assert_matmul(out[rows], exact_values(x)[rows], exact_values(w)[group])


def test_groups_that_fill_the_device_do_not_split_k(monkeypatch, launches):
    monkeypatch.setattr(runtime, "interpreted_target", runtime.GpuTarget("sm_90", sms=1))
    w = quantized(torch.randn(3, 8, 1024))
    mx.grouped_linear(torch.randn(3, 1024).bfloat16(), w, torch.tensor([0, 0, 0]))
    assert splits(launches) == [1]


@pytest.mark.parametrize("format", ["mxfp4", "fp4_g128", "fp8_b128"])
def test_wide_tiles_of_groups_that_fill_the_device(monkeypatch, launches, format):
    """The spare programs, past the groups' own, must write nothing."""
    monkeypatch.setattr(runtime, "interpreted_target", runtime.GpuTarget("sm_90", sms=2))
    x, w = quantized(torch.randn(24, 256), "fp8_g128"), quantized(torch.randn(3, 200, 256), format)
    out = torch.full((24, 200), 7.0)
    gpu.matmul(x, mx.prepare(w), Groups(ends=torch.tensor([20, 20, 22])), None, None, out)
    assert launches == [("gemm", (3 * 2, 1))] and (out[22:] == 7).all()
    for group, rows in ((0, slice(20)), (2, slice(20, 22))):
        assert_matmul(out[rows], exact_values(x)[rows], exact_values(w)[group])


@pytest.mark.parametrize("format", ["mxfp4", "mxfp6_e2m3", "mxfp6_e3m2", "nvfp4", "int4_g32"])
def test_slabs_hold_every_row_of_every_matrix(format):
    q = quantized(torch.randn(2, 3, 5, 300), format)
    w = mx.prepare(q)
    assert storage(w).layout.slabs and mx.prepare(w) is w
    for index in (slice(None), 1, (slice(None), slice(None, None, 2)), (1, 2, [4, 0, 4])):
        assert_same_bytes(w[index], q[index])


@pytest.mark.parametrize("rows", [3, 40])
def test_scales_that_do_not_fold_stay_exact(rows):
    """Activations pick single weights. Each matrix has one kind of row that E4M3 cannot hold."""
    codes, scales = torch.randint(256, (4, 8, 80)).byte(), torch.full((4, 8, 5), 120).byte()
    scales[0, 1, 4] = 132
    scales[1, 2] = torch.tensor([20, 230, 127, 21, 200])
    scales[2, 3, 2] = scales[3, 4, 0] = 255
    codes[3, 4, :16] = 0
    w = mx.QuantizedTensor("mxfp4", codes, scales)
    x = torch.eye(160)[torch.linspace(0, 159, rows).long()].expand(4, -1, -1)
    expected = (x.double() @ exact_values(w).mT).float()
    assert expected[2, :, 3].isnan().all() and expected[3, :, 4].isnan().all()
    for name in ("fp8_g128", None):
        operand = mx.quantize(x, name, "rceil") if name else x.bfloat16()
        result = mx.masked_linear(operand, mx.prepare(w), torch.full((4,), rows), out_dtype=F32)
        assert_identical(result + 0.0, expected + 0.0)


@pytest.mark.parametrize("exponent", [-110, 122])
def test_folding_keeps_the_range_of_activations(exponent):
    x = quantized(torch.randn(2, 256) * 2.0**exponent, "fp8_g128")
    w = mx.prepare(quantized(torch.randn(8, 256) * 2.0 ** (-exponent * 0.9)))
    assert_matmul(mx.linear(x, w, out_dtype=F32), exact_values(x), exact_values(w))


def test_new_weights_never_change_the_layout():
    """A captured graph goes on running the kernel that it has, on the memory that it has."""
    old = mx.prepare(quantized(torch.randn(8, 256)))
    new = gpu.prepare(quantized(torch.randn(8, 256) * 2.0 ** torch.arange(-128, 128)), over=old)
    before, after = storage(old), storage(new)
    assert after.layout == before.layout and after.layout.fragments
    assert after.codes is before.codes and after.scales is before.scales


@pytest.mark.parametrize("format", ["mxfp4", "mxfp6_e2m3", "mxfp8_e4m3", "nvfp4", "fp4_g128"])
def test_pickles_in_the_layout_of_plain_rows_still_work(format):
    q = quantized(torch.randn(20, 300), format)
    bits = storage(q).format.element.bits
    halves = format != "nvfp4" and bits < 8
    rows = object.__new__(layout.Rows)
    vars(rows).update(halves=halves, byte_scales=False)
    codes = orders.reorder("halves", storage(q).format.element, q.codes) if halves else q.codes
    old = pickle.loads(pickle.dumps(prepared_in(q, codes, q.scales.mT.contiguous().mT, rows)))
    assert find_layout("triton-rows" + "-halves" * halves) == storage(old).layout
    x = quantized(torch.randn(2, 300), "fp8_g128")
    for operand in (x, mx.dequantize(x).bfloat16()):
        values = exact_values(x) if operand is x else operand.double()
        assert_matmul(mx.linear(operand, old, out_dtype=F32), values, exact_values(q))
    assert storage(mx.prepare(old)).layout == storage(mx.prepare(q)).layout != rows
    for same in (old, mx.prepare(old)):
        assert_same_bytes(same, q)


def layer(gate, hidden, inner, count=3):
    rows = inner * (2 if gate.is_gated else 1)
    gate_up = mx.prepare(quantized(torch.randn(count, rows, hidden) * 3 / hidden**0.5))
    down = mx.prepare(quantized(torch.randn(count, hidden, inner) / inner))
    return Experts(gate_up, down, torch.randn(count, rows), torch.randn(count, hidden) / 9, gate)


def assert_layer(result, x, experts, ids, weights, tolerance):
    matrices = map(exact_values, experts[:2])
    exact = oracle.expert_layer(
        x.double(),
        *matrices,
        ids.long(),
        weights.double(),
        biases=experts[2:4],
        gate=experts.gate.name,
    )
    assert (result.double() - exact).abs().max() <= tolerance * exact.abs().max()


class PyTorchLaunches(TorchDispatchMode):
    """Adds each operation to the launches, unless it only allocates or takes a view."""

    def __init__(self, launches):
        super().__init__()
        self.launches = launches

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        if not function.is_view and "empty" not in function.__name__:
            self.launches.append(str(function))
        return function(*arguments, **options or {})


@pytest.mark.parametrize("gate", ["silu", "relu2"])
def test_moe_takes_at_most_five_launches(monkeypatch, gate):
    """The ids and the weights are strided views, as the engine's router leaves them."""
    experts, seen = layer(Gate(gate), 1024, 128, count=8), []
    monkeypatch.setattr(runtime, "launch", lambda kernel, *_, **__: seen.append(kernel.fn.__name__))
    cases = itertools.product((1, 1500), (torch.int32, torch.int64), (torch.bfloat16, F32))
    for tokens, id_dtype, dtype in cases:
        x, out = torch.empty(tokens, 1024, dtype=dtype), torch.empty(tokens, 1024)
        ids, weights = torch.zeros(tokens, 9, dtype=id_dtype)[:, :6], torch.ones(tokens, 12)[:, 6:]
        seen.clear()
        with PyTorchLaunches(seen):
            gpu.moe(x, experts, ids, weights, None, out)
        names = ["sort", "gemm", *["split_k"] * (tokens == 1), "gemm", "combine"]
        assert seen == [f"{name}_kernel" for name in names]


@pytest.mark.parametrize(
    ("gate", "hidden", "inner", "expected"),
    [("clamped_swiglu", 512, 20, [4, 1]), ("relu2", 512, 20, [4, 1]), ("silu", 20, 512, [1, 4])],
)
def test_either_gemm_of_moe_splits_k(launches, gate, hidden, inner, expected):
    experts, x, out = (
        layer(Gate(gate), hidden, inner),
        torch.randn(2, hidden),
        torch.empty(2, hidden),
    )
    ids, weights = torch.tensor([[2, 0], [-1, 2]]).int().T, torch.rand(2, 5)[:, 1::2]
    gpu.moe(x, experts, ids, weights, None, out)
    assert splits(launches) == expected
    assert_layer(out, x, experts, ids, weights, 2e-6)


def test_more_choices_than_the_sort_takes_at_once():
    experts, x, out = layer(Gate("silu"), 8, 8), torch.randn(70, 8), torch.empty(70, 8)
    ids, weights = torch.randint(-9, 3, (70, 16)).clamp(min=-1), torch.rand(70, 16)
    gpu.moe(x, experts, ids, weights, None, out)
    assert_layer(out, x, experts, ids, weights, 2e-6)


@pytest.mark.parametrize("tokens", [2, 40])
def test_bfloat16_between_the_gemms_only_on_request(tokens):
    experts, x = layer(Gate("silu"), 128, 136), torch.randn(tokens, 128).bfloat16()
    ids, weights = torch.randint(3, (tokens, 2)), torch.rand(tokens, 2)
    exact, kept, narrow = torch.empty(tokens, 128), torch.empty(tokens, 128), torch.empty_like(x)
    gpu.moe(x, experts, ids, weights, None, exact)
    gpu.moe(x, experts, ids, weights, None, kept, keeps_input_dtype=True)
    gpu.moe(x, experts, ids, weights, None, narrow)
    assert_layer(exact, x, experts, ids, weights, 2e-6)
    assert_layer(kept, x, experts, ids, weights, 2.0**-8)
    assert torch.equal(narrow, kept.bfloat16()) and not torch.equal(kept, exact)
