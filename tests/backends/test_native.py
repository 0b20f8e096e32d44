"""The native backend's own hazards: raw arguments, threads, processes and sheer size."""

import concurrent.futures
import os
import random
import re
import subprocess
import sys
from pathlib import Path

import oracle
import pytest
import torch
from oracle import assert_identical, assert_matmul, exact_values
from torch.utils.dlpack import from_dlpack, to_dlpack

import microscale as mx
from microscale import conformance
from microscale.backends import cpu, interface
from microscale.backends.cpu import native
from microscale.numerics import gates


@pytest.mark.parametrize(
    "case", conformance.cases(torch.device("cpu")), ids=lambda c: f"{c.operation}-{c.format}"
)
def test_conformance(kernels, case):
    assert list(case.faults()) == []


def test_structs_have_the_same_fields_in_python_and_cpp():
    """The core reads fields by position, so a reordering on one side would go unnoticed."""
    header = re.sub("//.*", "", (Path(__file__).parents[2] / "csrc/core/api.h").read_text())
    structs = dict(re.findall(r"struct (?!Buffer)(\w+) \{(.*?)\}", header, re.DOTALL))
    assert "TensorArgument" in structs
    for name, body in structs.items():
        twin = (vars(gates) | vars(interface) | vars(native))[name]
        assert twin._fields == tuple(re.findall(r"(\w+)[,;]", body))


def record_calls(monkeypatch, format):
    """Records one call of each kind into the core, with tensors in place of capsules."""
    calls, core = [], native.core

    class Recorder:
        def __getattr__(self, name):
            def call(*arguments):
                calls.append((name, convert(arguments, "PyCapsule", from_dlpack)))
                return getattr(core, name)(*convert(calls[-1][1], "Tensor", to_dlpack))

            return call

    with monkeypatch.context() as patch:
        patch.setattr(native, "core", Recorder())
        stack = mx.prepare(mx.quantize(torch.randn(2, 20, 40), format))
        down, x, two = (
            mx.quantize(torch.randn(2, 40, 10), format),
            torch.randn(4, 40),
            torch.tensor([1, 2]),
        )
        mx.dequantize(stack[1][2:5])
        mx.linear(mx.quantize(x, format), stack[0], torch.ones(20))
        mx.grouped_linear(x, stack, two, activation_format="mxint8")
        mx.masked_linear(x.view(2, 2, 40), stack, two)
        mx.moe(
            x, stack, down, torch.randint(2, (4, 2)), torch.ones(4, 2), down_bias=torch.ones(2, 40)
        )
        cpu.find_route(torch.tensor([[0, 3], [-1, 2]]), torch.tensor([0, 2, 4]))
        rows = torch.tensor([[9, 0, 3], [9, -1, 2]], dtype=torch.int32).view(torch.uint8)
        cpu.sort_choices(rows, slice(4, 12), range(2, 4))
        cpu.gather_rows(rows, slice(1, 9), torch.tensor([1, 0]), rows.clone(), 4)
    return calls


def convert(value, type_name, function):
    if isinstance(value, tuple):
        return tuple(convert(part, type_name, function) for part in value)
    return function(value) if type(value).__name__ == type_name else value


def damage(value, rng):
    if isinstance(value, tuple):
        index = rng.randrange(len(value))
        return (*value[:index], damage(value[index], rng), *value[index + 1 :])
    if isinstance(value, bool | float):
        return type(value)(not value)
    if isinstance(value, int):
        return rng.choice([0, -1, value + 1, value - 1, value * 2, 2**31, 2**62, -(2**63)])
    if isinstance(value, str):
        return rng.choice(["", "nonsense", "search", *oracle.ALL])
    if value is None:
        return torch.ones(rng.randrange(4), dtype=rng.choice([torch.int64, torch.float32]))
    flat = value.flatten()
    filled = torch.full_like(flat, rng.choice([255, 3, 0]))
    return rng.choice(
        [None, flat[1:], flat[:0], flat.repeat(2), flat.half(), flat.long(), filled, -filled]
    )


@pytest.mark.parametrize("format", ["mxfp6", "nvfp4", "fp8_b128"])
def test_damaged_arguments_are_refused_or_harmless(variant, monkeypatch, format):
    """A crash fails this test in any build, and the sanitized build catches stray accesses too."""
    torch.set_num_threads(2)  # The calls record it, and large counts are left out below.
    rng, refused, calls = random.Random(0), 0, record_calls(monkeypatch, format)
    for name, arguments in calls * 60:
        damaged = damage(convert(arguments, "Tensor", torch.clone), rng)
        if isinstance(damaged[-1], int) and damaged[-1] > 8:
            continue  # An absurd thread count is merely slow.
        try:
            getattr(native.core, name)(*convert(damaged, "Tensor", to_dlpack))
        except ValueError:
            refused += 1
    assert refused > len(calls) * 25


def test_strided_buffers_are_refused():
    q = mx.quantize(torch.ones(4, 32), "mxfp4")
    with pytest.raises(TypeError):
        native.core.dequantize(native.argument(q), to_dlpack(torch.empty(1).expand(4, 32)), 1)


def test_flushing_subnormals_does_not_reach_the_kernels():
    x = torch.full((4, 32), 2.0**-128)
    expected = x.clone()
    torch.set_flush_denormal(True)
    try:
        result = mx.dequantize(mx.quantize(x, "mxfp4"))
    finally:
        torch.set_flush_denormal(False)
    assert_identical(result, expected)


def test_no_bit_depends_on_how_weights_are_prefetched():
    w, x = mx.prepare(mx.quantize(torch.randn(300, 700), "mxfp4")), torch.randn(20, 700)

    def results():
        inputs = [x[:1].bfloat16(), x[:2], x[:4], x]
        options = [{"activation_format": n, "out_dtype": torch.float32} for n in (None, "mxint8")]
        return torch.cat([mx.linear(a, w, **option) for a in inputs for option in options])

    own, expected = native.core.current_streaming(), results()
    try:
        for choice in [(0, 4, 1024), (1, 1, 0), (2, 2, 4096), (1, 8, 100)]:
            native.core.set_streaming(*choice)
            assert_identical(results(), expected)
    finally:
        native.core.set_streaming(*own)


@pytest.mark.parametrize("threads", [16, 64, 96])
def test_one_token_keeps_many_threads_busy(threads):
    """The experts have Qwen3-30B-A3B's widths. Only tasks and barriers are counted."""
    shapes = (8, 1536, 2048), (8, 2048, 768)
    gate_up, down = (mx.prepare(mx.quantize(torch.ones(s).bfloat16(), "mxfp4")) for s in shapes)
    operands = torch.ones(1, 2048), gate_up, down, torch.arange(8)[None], torch.ones(1, 8)
    torch.set_num_threads(threads)
    native.core.take_census(True)
    try:
        mx.moe(*operands, activation_format="mxint8")
    finally:
        loops = [tasks for used, *tasks in native.core.take_census(False) if used > 1]
    first, _gates, second = map(len, loops)
    for tasks in (first, second):
        assert tasks / (threads * -(-tasks // threads)) >= 0.88


def test_calls_from_several_python_threads():
    w, xs = mx.prepare(mx.quantize(torch.randn(256, 512), "mxfp4")), torch.randn(32, 9, 512)
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda x: mx.linear(x, w), xs))
    assert_matmul(torch.stack(results), xs.double(), exact_values(w))


def test_more_than_2_to_the_31_elements():
    rows, columns = 2**15 + 16, 2**16
    x = torch.zeros(rows, columns, dtype=torch.bfloat16)
    x[-1], x[0] = torch.randn(2, columns)
    q, ends = mx.quantize(x, "mxint8"), mx.quantize(x[[0, -1]], "mxint8")
    del x
    assert_identical(mx.dequantize(q, torch.bfloat16)[[0, -1]], mx.dequantize(ends, torch.bfloat16))
    q, row = mx.prepare(q), torch.randn(1, columns)
    assert_identical(q[-1].codes, ends[1].codes)
    result = mx.linear(row, q)
    assert_matmul(result[:, [0, -1]], row.double(), exact_values(ends))
    assert not result[:, 1:-1].any()


def run_python(code, **environment):
    command = [sys.executable, "-c", code]
    return subprocess.run(
        command, env=os.environ | environment, capture_output=True, text=True, timeout=120
    )


def test_the_variant_can_be_pinned():
    code = "from microscale.backends import cpu; print(cpu.describe(None))"
    assert run_python(code, MICROSCALE_ISA="scalar").stdout.startswith("cpu scalar")
    assert (
        "'sse9', but this processor runs only scalar"
        in run_python(code, MICROSCALE_ISA="sse9").stderr
    )


def test_a_forked_child_does_not_hang():
    code = """
import os, torch, microscale as mx
torch.set_num_threads(2)
x, w = torch.ones(64, 512), mx.prepare(mx.quantize(torch.ones(512, 512), "mxfp4"))
mx.linear(x, w)
if os.fork() == 0:
    torch.set_num_threads(2)
    os._exit(int(mx.linear(x, w)[0, 0].item() != 512))
print(os.wait()[1])
"""
    assert run_python(code).stdout == "0\n"


def test_importing_is_lazy():
    code = "import sys, microscale, microscale.cli; print('torch' in sys.modules)"
    assert run_python(code).stdout == "False\n"
    assert all(callable(getattr(mx, name)) for name in mx.__all__)
