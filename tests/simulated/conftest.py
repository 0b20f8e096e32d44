"""Every test here runs beside the simulated device, and fails on any fault that it records."""

import pytest
import simulated_backend
import simulated_device as sim

from microscale import backends
from microscale.models.engine.scheduler import Engine
from microscale.models.host_experts import host_experts

# To choose SDPA's kernel, transformers reads whether a batch has padding, before its first layer.
_NOT_OURS = "transformers.masking_utils"


@pytest.fixture(autouse=True)
def no_faults():
    sim.faults.clear()
    yield
    assert not sim.faults


@pytest.fixture
def device_backend():
    return simulated_backend


@pytest.fixture(autouse=True)
def chosen_backend(monkeypatch, device_backend):
    usual = backends._for_device

    def for_device(name, device):
        return device_backend if name is None and device.type == "sim" else usual(name, device)

    monkeypatch.setattr(backends, "_for_device", for_device)


@pytest.fixture(autouse=True)
def decoding_steps(monkeypatch):
    """Limits the read-backs of every decoding step on the device, and lists each one's transfers.

    A step may fetch its tokens, the input of each layer of host experts, and recorded routing.
    """
    steps, step = [], Engine.step

    def checked(engine):
        live = list(engine._live.values())
        is_decoding = all(len(s.tokens) > len(s.request.prompt) for s in live)
        with sim.transfers() as log:
            tokens = step(engine)
        if live and is_decoding and log:
            reads = [t.caller for t in log if t.is_read_back and not t.caller.startswith(_NOT_OURS)]
            records = any(s.request.records_experts for s in live)
            if len(reads) > (allowed := 1 + len(host_experts(engine._model)) + records):
                sim.fail(f"a decoding step has more than {allowed} read-backs: {reads}")
            steps.append(log)
        return tokens

    monkeypatch.setattr(Engine, "step", checked)
    return steps
