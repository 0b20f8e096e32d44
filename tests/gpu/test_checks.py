"""`make gpu-check` and `microscale check --device cuda`, as far as they run without a GPU."""

import json
import os
import subprocess
import sys

import pytest
import torch

from microscale import conformance, use_backend
from microscale.backends.triton import attention, runtime
from microscale.bench import gpu_models
from microscale.ops.primitive_checks import CHECKS

# GPU machines often have little more than torch, triton and transformers.
ABSENT = ["gguf", "tomli_w", "fastapi", "uvicorn", "pydantic", "llguidance", "torchao", "peft"]


def test_a_dry_run_of_gpu_check(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        f"import sys; sys.modules.update(dict.fromkeys({ABSENT}))"
    )
    subprocess.run(
        [sys.executable, "-m", "microscale.bench.gpu_check", tmp_path / "out.json", "--rehearse"],
        env=os.environ | {"PYTHONPATH": f"{tmp_path}:{os.environ['PYTHONPATH']}"},
        check=True,
    )
    report = json.loads((tmp_path / "out.json").read_text())
    assert (report["faults"], report["unfinished"], len(report["tables"])) == ([], [], 10)
    rows = [row for table in report["tables"] for row in table["rows"]]
    errors = {row["kernel"]: row["sqnr_db"] for row in rows if row.get("activations") == "mxfp8"}
    assert errors["tl.dot_scaled"] == pytest.approx(errors["microscale"], abs=0.1)
    assert any(row.get("kernel") == "PyTorch" and "diff" in row for row in rows)


def test_wrong_attention_is_a_fault_although_the_engine_would_go_around_it(monkeypatch):
    def noise(*arguments):
        result = attend(*arguments)
        result.buffer.normal_()
        return result

    attend, device = attention.attention, torch.device("cpu")
    monkeypatch.setattr(attention, "attention", noise)
    with use_backend("triton"):
        with pytest.raises(RuntimeError, match="the decoder is transformers"):
            list(gpu_models.time_model(device, True))
        assert list(CHECKS["attention"](device)) == ["prefill", "decoding"]


def test_the_default_check_compiles_few_kernels(monkeypatch):
    """A kernel of the sample compiles in 0.4 to 1.2 s, so this many take two minutes at most."""
    kernels = set()

    def specialization(value):
        if isinstance(value, torch.Tensor):
            return value.dtype, value.data_ptr() % 16 == 0
        if not isinstance(value, int):
            return repr(value)
        return value == 1, value % 16 == 0

    def record(kernel, grid, *arguments, **options):
        fixed = set(kernel.kwargs.get("do_not_specialize") or ())
        named = zip(kernel.arg_names, arguments, strict=False)
        key = [specialization(value) for name, value in named if name not in fixed]
        kernels.add((kernel.__name__, *key, repr(options)))

    monkeypatch.setattr(runtime, "launch", record)
    with use_backend("triton"):
        for case in conformance.cases(torch.device("cpu"), thorough=False):
            list(case.faults())
    assert 40 < len(kernels) <= 100
