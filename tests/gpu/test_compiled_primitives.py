"""What the engine's primitives compile to for real GPUs. Nothing here runs them."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

QWEN3 = [("attention", 32, 4, 128, 128), ("router", 2048, 128, 1)]
DEEPSEEK = [("attention", 128, 1, 576, 512, "bfloat16", "latent"), ("absorbed", "bfloat16")]
OTHERS = [
    ("attention", 64, 8, 64, 64, "bfloat16", "window"),
    ("attention", 16, 2, 256, 256),
    ("attention", 16, 2, 512, 512),
    ("attention", 8, 8, 192, 128, "float16"),
    ("attention", 32, 4, 128, 128, "float32"),
    ("router", 7168, 256, 8),
    ("absorbed", "float32"),
    ("elementwise",),
]


@pytest.mark.parametrize("target", ["sm_90", "sm_80", "sm_100", "gfx950"])
def test_primitives_compile_once_whatever_the_batch(target, request):
    """With --all-models, every shape is compiled for every GPU, which takes minutes."""
    calls = QWEN3 + DEEPSEEK
    if request.config.getoption("all_models"):
        calls = calls + OTHERS
    elif target != "sm_90":
        pytest.skip("needs --all-models")
    script = Path(__file__).with_name("compile_primitives.py")
    command = [sys.executable, script, target, json.dumps(calls)]
    output = subprocess.check_output(command, env=os.environ | {"TRITON_INTERPRET": "0"})
    for call, kernels in zip(calls, json.loads(output), strict=True):
        names = [kernel["name"] for kernel in kernels]
        # Attention has one tile for decoding and one for prefill.
        repeats = {"attention_kernel": 2, "elementwise_kernel": 4}
        assert all(names.count(name) <= repeats.get(name, 1) for name in names), call
        for kernel in kernels:
            assert kernel["fits"] and not kernel["in_flight"], (call, kernel)
            assert not any("tf32" in dot or "xf32" in dot for dot in kernel["dots"]), (call, kernel)
            assert target != "sm_90" or kernel["spilled_bytes"] == 0, (call, kernel)
            if target == "sm_90" and kernel["name"] == "attention_kernel":
                assert kernel["prefetches"] and (kernel["dots"] or "float32" in call), call
