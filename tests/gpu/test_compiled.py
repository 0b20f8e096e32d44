"""What the kernels compile to for real GPUs. Nothing here runs them."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from microscale.formats import FORMATS

TARGETS = ["sm_80", "sm_90", "sm_100", "gfx950"]
FP8_BY_FP4 = [
    ("gemm", "fp8_g128", "fp4_g32", 512, "contiguous"),
    ("gemm", "fp8_g128", "fp4_g128", 1024, "masked"),
    ("gemm", "fp8_g128", "fp4_g32", 512, "contiguous", 2048, False),
    ("gemm", "fp8_g128", "fp4_g32", 64, "dense", 2048, False),
    ("gemm", "fp8_g128", "fp8_b128", 1),
    ("gemm", "fp8_g128", "mxfp4", 13, "dense", 300),
]
MX_BY_MX = [("gemm", "mxfp8", "mxfp4", rows) for rows in (1, 64, 1024)]
FLOAT_ACTIVATIONS = [
    ("gemm", "bfloat16", "mxfp4", 16),
    ("gemm", "bfloat16", "mxfp6", 512, "contiguous"),
    ("gemm", "bfloat16", "mxfp8", 1024),
    ("gemm", "float16", "nvfp4", 64),
    ("gemm", "float32", "mxint8", 5, "dense", 300),
    ("gemm", "bfloat16", "fp4_g32", 130, "dense", 300),
    ("gemm", "bfloat16", "int4_g32", 16),
    ("gemm", "bfloat16", "int4_g32", 512, "contiguous"),
    ("moe", "mxfp8_e5m2"),
]


def compiled(target, calls):
    """For each call, a record of each kernel that it launches."""
    command = [
        sys.executable,
        Path(__file__).with_name("compile_ahead.py"),
        target,
        json.dumps(calls),
    ]
    output = subprocess.check_output(command, env=os.environ | {"TRITON_INTERPRET": "0"})
    results = json.loads(output)
    for call, kernels in zip(calls, results, strict=True):
        assert kernels and all(kernel["fits"] for kernel in kernels), call
        if target == "sm_90" and call[0] != "baseline":
            assert all(kernel["spilled_bytes"] == 0 for kernel in kernels), call
            # A dot that is still running reads registers which the next step overwrites.
            assert not any(kernel["in_flight"] for kernel in kernels), call
    return results


def assert_instructions(target, calls, *words):
    for call, kernels in zip(calls, compiled(target, calls), strict=True):
        instructions = [name for kernel in kernels for name in kernel["instructions"]]
        assert instructions and all(
            re.search(word, name) for word in words for name in instructions
        ), call


@pytest.mark.parametrize(
    ("target", "words"),
    [
        ("sm_80", ["mma.sync", "bf16"]),
        ("sm_90", ["wgmma", "e4m3.e4m3"]),
        ("sm_100", ["tcgen05", "f8f6f4"]),
        ("gfx950", ["v_mfma", "fp8_fp8|f8f6f4"]),
    ],
)
def test_fp8_activations(target, words):
    assert_instructions(target, FP8_BY_FP4, *words)


@pytest.mark.parametrize(
    ("target", "words"),
    [
        ("sm_80", ["mma.sync", "bf16"]),
        ("sm_90", ["wgmma", "bf16"]),
        ("sm_100", ["tcgen05", "block_scale"]),
        ("gfx950", ["v_mfma_scale"]),
    ],
)
def test_mxfp8_by_mxfp4_at_every_height(target, words):
    assert_instructions(target, MX_BY_MX, *words)


@pytest.mark.parametrize("target", TARGETS)
def test_float_activations(target):
    assert_instructions(target, FLOAT_ACTIVATIONS, "wgmma" if target == "sm_90" else "f16")


def test_small_groups_take_sixteen_rows_and_large_ones_one_tile_of_sixty_four():
    ((kernel,),) = compiled("sm_90", FP8_BY_FP4[:1])
    assert {name.split(".")[4] for name in kernel["instructions"]} == {"m64n16k32", "m64n64k32"}


@pytest.mark.parametrize("target", TARGETS)
def test_codecs_compile_to_exact_arithmetic(target):
    names = FORMATS if target == "sm_90" else ["mxfp6_e3m2", "nvfp4", "fp8_b128"]
    calls = [("codec", name, FORMATS[name].default_rule) for name in names]
    calls += [
        ("codec", "mxfp4", "search"),
        ("codec", "nvfp4", "search"),
        ("codec", "fp4_g32", "rceil"),
    ]
    for call, kernels in zip(calls, compiled(target, calls), strict=True):
        assert len(kernels) == (3 if call[1] == "nvfp4" else 2)
        assert not any(kernel["flushes"] for kernel in kernels), call


def test_the_dot_scaled_baseline_compiles_for_hopper():
    assert_instructions("sm_90", [("baseline", 1), ("baseline", 1024)], "bf16")
