"""The triton backend's host code on the simulated device, with its kernels in the interpreter."""

import pytest
import torch
from simulated_backend import kernel_argument
from simulated_device import SIM
from simulated_runs import assert_generates_like
from tiny_models import tiny

import microscale as mx
from microscale.backends import triton
from microscale.backends.triton import runtime


@pytest.fixture
def device_backend(monkeypatch):
    launch = runtime.launch

    def on_device(kernel, grid, *arguments, **options):
        options = {name: kernel_argument(value) for name, value in options.items()}
        launch(kernel, grid, *map(kernel_argument, arguments), **options)

    monkeypatch.setattr(runtime, "launch", on_device)
    return triton


def test_a_model(decoding_steps, tmp_path):
    sizes = {"hidden_size": 64, "moe_intermediate_size": 32, "head_dim": 16, "num_experts": 4}
    tiny("qwen3_moe", num_hidden_layers=1, **sizes).save_pretrained(tmp_path)
    model, on_cpu = (mx.load(tmp_path, "mxfp4_moe", own, torch.bfloat16) for own in (SIM, "cpu"))
    assert "kernels: triton" in mx.summary(model) and "decoder: lean" in mx.summary(model)
    assert_generates_like(model, on_cpu, [[5, 6, 7], [9]], steps=2, tolerance=0.05)
    assert len(decoding_steps) == 1
