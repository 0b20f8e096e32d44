"""What the kernels compile to for real GPUs. Nothing here runs them.

Compiling is slow, so each kernel is in one test, which makes every check that applies to it.
A call is ("gemm", activations, weights, rows, grouping, K, whether prepared), with eight groups.
"""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import triton

from microscale.formats import FORMATS, get_format

FP4_G32 = "fp4_g32:rceil"  # Its scales are powers of two, as DeepGEMM's are.
MASKED_FLOAT_SCALES = ("gemm", "fp8_g128", "fp4_g32", 1024, "masked")
# These hit a cap on registers that is worth more than the few bytes that they spill.
CAPPED = [
    ("gemm", "bfloat16", "mxfp4", 1024, "masked"),
    ("codec", "fp8_b128", "amax"),
    *(("codec", name, "amax", 1024) for name in ("nvfp4", "fp8_b128", "fp4_g128")),
]
# MASKED_FLOAT_SCALES spills in its tile of 64 rows, which is still a fifth faster than two of 32.
SPILLED_BYTES = dict.fromkeys(CAPPED, 48) | {MASKED_FLOAT_SCALES: 96}


def compiled(target, calls):
    """Yields each call and a record of each kernel that it launches, after the common checks."""
    script = Path(__file__).with_name("compile_ahead.py")
    command = [sys.executable, script, target, json.dumps(list(calls))]
    output = subprocess.check_output(command, env=os.environ | {"TRITON_INTERPRET": "0"})
    for call, kernels in zip(calls, json.loads(output), strict=True):
        assert kernels, call
        for kernel in kernels:
            assert kernel["fits"] and not kernel.get("races"), call
            for words, shifts in kernel["packs"]:  # fragments.py relies on this.
                assert all(shift.isdigit() for shift in shifts), call
                assert words == 1 or shifts != ["0", "8", "16", "24"], call
            if target == "sm_90" and call[0] != "baseline":
                assert kernel["spilled_bytes"] <= SPILLED_BYTES.get(call, 0), call
                # A dot that is still running reads registers which the next step overwrites.
                assert not kernel["in_flight"], call
        yield call, kernels


def gemms(kernels, *words):
    found = [kernel for kernel in kernels if kernel["instructions"]]
    names = [name for kernel in found for name in kernel["instructions"]]
    assert names and all(re.search(word, name) for word in words for name in names), names
    return found


def assert_pipelined(call, kernel):
    assert kernel["loops"], call
    for loop in kernel["loops"]:
        assert loop["blocking_loads"] == 0 and loop["barriers"] <= 3, (call, loop)


def assert_fills_an_sm(call, kernel, bits=None):
    """Four blocks share an SM, or two of the wide tile that masked FP8 GEMMs take.

    With the weights' `bits`, this counts the steps that load while a block of 16 rows multiplies.
    """
    blocks = 2 if call[1] == "fp8_g128" and "masked" in call else 4
    assert kernel["registers"] <= 512 // blocks and kernel["blocks"] >= blocks, (call, kernel)
    if bits:
        loop = max((x for x in kernel["loops"] if x["rows"] == 16), key=lambda x: x["weights"])
        in_flight = blocks * loop["steps_in_flight"] * loop["weights"] * bits // 8
        assert in_flight >= 48 << 10, (call, loop)


# The most instructions for 8,192 weights, by the rows of each tile in the kernel. The budgets are
# 220 and 250. A figure above them is a budget that timing overruled, as docs/gpu.md explains.
BUDGETS = {
    "fp8": {
        ("gemm", "fp8_g128", FP4_G32, 16): {16: 220},
        ("gemm", "fp8_g128", FP4_G32, 128, "contiguous"): {16: 220, 32: 220},
        ("gemm", "fp8_g128", FP4_G32, 512, "contiguous"): {16: 220, 64: 220},
        ("gemm", "fp8_g128", FP4_G32, 1024, "masked"): {16: 220, 64: 220},
    },
    "bf16": {
        ("gemm", "bfloat16", "mxfp4", 16): {16: 250},
        ("gemm", "bfloat16", "mxfp4", 128, "contiguous"): {16: 250, 32: 255},
        ("gemm", "bfloat16", "mxfp4", 512, "contiguous"): {16: 250, 64: 250},
        ("gemm", "bfloat16", "mxfp4", 1024, "masked"): {16: 250, 64: 270},
        ("gemm", "bfloat16", "mxfp4", 128, "contiguous", 2880): {16: 250, 32: 260},
        ("gemm", "bfloat16", "mxfp4", 1024): {128: 265},
        ("moe", "mxfp4", 2, "silu"): {16: 255},
    },
}


@pytest.mark.parametrize("kind", BUDGETS)
def test_fp4_main_loops_keep_their_budgets_on_hopper(kind):
    for call, kernels in compiled("sm_90", BUDGETS[kind]):
        budgets = BUDGETS[kind][call]
        for kernel in gemms(kernels, "wgmma", "e4m3.e4m3" if kind == "fp8" else "bf16"):
            assert_pipelined(call, kernel)
            assert bool(kernel["packs"]) == (kind == "fp8") and kernel["starts_early"]
            # The loop for scales that do not fold takes one block of 32 in a step.
            loops = [loop for loop in kernel["loops"] if loop["weights"] >= 8192]
            assert sorted(loop["rows"] for loop in loops) == sorted(budgets), call
            for loop in loops:
                assert loop["instructions"] * 8192 / loop["weights"] <= budgets[loop["rows"]], call
                assert loop["shared_stores"] == 0, call
            if call[0] == "moe" or call[3] <= 16 * 8 or "masked" in call:
                assert_fills_an_sm(call, kernel, bits=4)


# FP4 that misses the budgets for instructions, with the figure that it holds in their place.
OVER_BUDGET = {
    ("gemm", "fp8_g128", "fp4_g32", 16): 235,
    ("gemm", "fp8_g128", "mxfp4", 16, "dense", 2048, False): 345,
    ("gemm", "bfloat16", "mxfp4", 16, "dense", 2048, False): 385,
}
SHORT_GROUPS = [
    *OVER_BUDGET,
    ("gemm", "fp8_g128", "fp4_g128", 1024, "masked"),
    ("gemm", "fp8_g128", "fp8_b128", 1024, "masked"),
    ("gemm", "bfloat16", "mxfp6", 128, "contiguous"),
    ("gemm", "bfloat16", "mxfp8", 128, "contiguous"),
    ("gemm", "bfloat16", "mxint8", 16),
    ("gemm", "bfloat16", "nvfp4", 16),
]
# Their steps hold 1 or 2 KiB of weights, so they miss the budget for weights in flight.
SHORT_STEPS = [
    ("gemm", "bfloat16", "int4_g32", 16),
    ("gemm", "float32", "mxfp4", 128, "contiguous"),
]
LONG_GROUPS = [
    ("gemm", "float16", "nvfp4", 64),
    ("gemm", "bfloat16", "mxint8", 1024),
    ("gemm", "fp8_g128", "fp4_g128", 1024, "masked", 2048, False),
]
UNALIGNED = [
    ("gemm", "fp8_g128", "mxfp4", 13, "dense", 300),
    ("gemm", "float32", "mxint8", 5, "dense", 300),
]


def test_the_other_main_loops_on_hopper():
    for call, kernels in compiled("sm_90", SHORT_GROUPS + SHORT_STEPS + LONG_GROUPS + UNALIGNED):
        (kernel,) = gemms(kernels, "wgmma", "e4m3.e4m3" if call[1] == "fp8_g128" else "bf16")
        if call not in UNALIGNED:
            assert_pipelined(call, kernel)
        if call in SHORT_STEPS:
            assert_fills_an_sm(call, kernel)
        if call in OVER_BUDGET:
            assert kernel["loops"][0]["instructions"] <= OVER_BUDGET[call], call
        if call in SHORT_GROUPS:
            assert_fills_an_sm(call, kernel, get_format(call[2]).element.bits)


def test_scales_that_do_not_fold_take_the_wide_tile():
    for call, kernels in compiled("sm_90", [MASKED_FLOAT_SCALES]):
        (kernel,) = gemms(kernels, "wgmma", "e4m3.e4m3")
        assert_fills_an_sm(call, kernel, bits=4)
        (loop,) = (loop for loop in kernel["loops"] if loop["rows"] == 16)
        assert loop["weights"] == 16384 and loop["instructions"] <= 2 * 220, loop
        assert loop["blocking_loads"] == loop["shared_stores"] == 0, loop


def test_one_kernel_serves_every_aligned_k_and_split():
    calls = [("gemm", "bfloat16", "mxfp4", 16, "dense", k) for k in (1024, 2048, 7168)]
    assert len({kernels[0]["hash"] for _, kernels in compiled("sm_90", calls)}) == 1


FP8_BY_FP4 = ("gemm", "fp8_g128", FP4_G32, 16)
MX_BY_MX = [("gemm", "mxfp8", "mxfp4", rows) for rows in (1, 64, 1024)]


def test_blackwell_stores_no_single_bytes_to_shared_memory():
    calls = [FP8_BY_FP4, ("gemm", "fp8_g128", "fp4_g128", 64), ("gemm", "bfloat16", "mxfp4", 16)]
    words = {"fp8_g128": "f8f6f4", "bfloat16": "f16", "mxfp8": "block_scale"}
    for call, kernels in compiled("sm_100", calls + MX_BY_MX):
        (kernel,) = gemms(kernels, "tcgen05", words[call[1]])
        (loop,) = kernel["loops"]
        assert loop["byte_stores"] == loop["blocking_loads"] == 0, (call, loop)


FLOAT_ACTIVATIONS = [
    ("gemm", "bfloat16", "mxfp4", 16),
    ("gemm", "bfloat16", "mxfp6", 512, "contiguous"),
    ("gemm", "bfloat16", "mxfp8", 1024),
    ("gemm", "float16", "nvfp4", 64),
    ("gemm", "float32", "int4_g32", 5, "dense", 300),
    ("moe", "mxfp8_e5m2", 1, "gelu"),
]
OTHER_GPUS = {
    "sm_80": {"mma.sync.*bf16": [FP8_BY_FP4, *FLOAT_ACTIVATIONS]},
    "sm_100": {"f16": FLOAT_ACTIVATIONS[1:]},
    "sm_120": {"mma.sync.*e4m3": [FP8_BY_FP4]},
    "gfx950": {
        "v_mfma.*(fp8_fp8|f8f6f4)": [FP8_BY_FP4, ("gemm", "fp8_g128", "fp8_b128", 1024, "masked")],
        "v_mfma_scale": MX_BY_MX,
        "f16": FLOAT_ACTIVATIONS,
    },
}


@pytest.mark.parametrize("target", OTHER_GPUS)
def test_other_gpus_use_their_tensor_cores(target):
    words = {call: word for word, calls in OTHER_GPUS[target].items() for call in calls}
    for call, kernels in compiled(target, words):
        gemms(kernels, words[call])


@pytest.mark.parametrize("target", ["sm_80", "sm_90", "sm_100", "gfx950"])
def test_codecs_compile_to_exact_arithmetic(target):
    names = FORMATS if target == "sm_90" else ["mxfp6_e3m2", "nvfp4", "fp8_b128"]
    calls = [("codec", name, FORMATS[name].default_rule) for name in names]
    calls += [
        ("codec", "mxfp4", "search"),
        ("codec", "nvfp4", "search"),
        ("codec", "nvfp4", "amax", 1000, "bfloat16", 1),  # A tile spans several matrices.
        ("codec", "fp4_g32", "rceil"),
    ]
    if target == "sm_90":  # Whole blocks have fewer registers, and float32 another layout.
        calls += [call for call in CAPPED if call[0] == "codec" and call not in calls]
        calls += [("codec", "mxfp6_e2m3", "even", k, "float32") for k in (600, 1024)]
    for call, kernels in compiled(target, calls):
        assert len(kernels) == (4 if call[1] == "nvfp4" else 2)
        # The pattern is PTX's, so on gfx950 this shows only that the codecs compile.
        assert not any(kernel["flushes"] for kernel in kernels), call


def test_a_sum_that_ptxas_gets_wrong_is_refused(capfd, monkeypatch):
    """Newer Tritons would take ptxas 13, which gets it right, but they still ship ptxas 12."""
    monkeypatch.setenv("TRITON_PTXAS_BLACKWELL_PATH", triton.knobs.nvidia.ptxas.path)
    with pytest.raises(subprocess.CalledProcessError):
        list(compiled("sm_90", [("paired_sum",)]))
    assert "RuntimeError: ptxas has miscompiled paired_sum_kernel" in capfd.readouterr().err


def test_the_dot_scaled_baseline_compiles_for_hopper():
    for _, kernels in compiled("sm_90", [("baseline", 1), ("baseline", 1024)]):
        gemms(kernels, "bf16")
