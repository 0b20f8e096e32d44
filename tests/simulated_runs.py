"""Starts the tests on the simulated device, and compares their generation with the CPU's."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import microscale as mx

PROMPTS = [[5, 6, 7], list(range(10, 41)), [9]]  # The longest crosses a page as it decodes.


def run_pytest(*arguments):
    """PyTorch cannot unregister a device, so these tests get a process of their own."""
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *arguments],
        cwd=Path(__file__).parent.parent,
        env=os.environ | {"OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr


def assert_generates_like(model, on_cpu, prompts=PROMPTS, steps=4, tolerance=1e-3, **options):
    found, expected = (
        mx.generate(own, prompts, steps, stop_token_ids=[], **options) for own in (model, on_cpu)
    )
    assert found.token_ids == expected.token_ids
    for own, wanted in zip(found.logprobs, expected.logprobs, strict=True):
        assert own == pytest.approx(wanted, abs=tolerance)
    return found, expected
