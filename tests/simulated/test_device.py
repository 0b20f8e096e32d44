"""The simulated device holds real values, and each of its checks can fail."""

import contextlib

import pytest
import simulated_backend
import simulated_device as sim
import torch
from simulated_device import SIM, SimulationError
from tiny_models import tiny

import microscale as mx
from microscale.backends.interface import Groups
from microscale.models.engine.runner import PagedRunner
from microscale.ops.custom_ops import is_traced


@contextlib.contextmanager
def failing(message):
    with pytest.raises(SimulationError, match=message):
        yield
    assert sim.faults
    sim.faults.clear()


def test_values_views_and_gradients():
    x = torch.arange(6.0, device=SIM).view(2, 3)
    x[:, 1] = -1
    x[[1]] *= torch.tensor(2.0)
    assert x.device == SIM and not is_traced(x)
    assert (x @ x.T).tolist() == [[5, 22], [22, 140]]
    x.requires_grad_().square().sum().backward()
    assert x.grad.tolist() == (2 * x).tolist()
    with pytest.raises(TypeError, match="numpy"):
        x.detach().numpy()


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x, host: x + host,
        lambda x, host: host.add_(x),
        lambda x, host: host.sum().add_(x.sum()),
        lambda x, host: torch.cat([x, host]),
        lambda x, host: host[x.long()],
        lambda x, host: x.index_select(0, host.long()),
        lambda x, host: x.index_put((x.long(),), host),
        lambda x, host: x[None] @ host[:, None],
        lambda x, host: torch.neg(x, out=host),
        lambda x, host: x.normal_(generator=torch.Generator()),
    ],
)
def test_mixing_devices_fails(mistake):
    with failing("mixes devices"):
        mistake(torch.ones(3, device=SIM), torch.ones(3))


def test_a_kernel_takes_no_host_pointer():
    x, w = torch.ones(2, 32, device=SIM), mx.quantize(torch.ones(1, 4, 32, device=SIM), "mxfp4")
    with failing("a kernel mixes devices"):
        simulated_backend.matmul(x, w, Groups(torch.tensor([2])), None, None, x.new_empty(2, 4))


@pytest.mark.parametrize(
    "read",
    [
        torch.Tensor.tolist,
        torch.Tensor.cpu,
        torch.Tensor.nonzero,
        torch.Tensor.unique,
        torch.Tensor.bincount,
        torch.repeat_interleave,
        lambda x: x[0].item(),
        lambda x: bool(x.any()),
        lambda x: x[x > 0],
        lambda x: x.masked_select(x > 0),
        lambda x: x.index_put((x > 0,), x[1:]),
        lambda x: torch.equal(x, x),
        lambda x: torch.zeros(3).copy_(x),
    ],
)
def test_read_backs_are_counted(read):
    x = torch.arange(3, device=SIM)
    with sim.transfers() as log:
        x[x].sum(), x.repeat_interleave(x, output_size=3), x.clone().masked_fill_(x > 0, 1)
        assert not log
        read(x)
    assert [transfer.is_read_back for transfer in log] == [True]


def test_a_read_back_fails_a_decoding_step(monkeypatch):
    run = PagedRunner.run

    def reading(runner, batch):
        output = run(runner, batch)
        assert not output.logits.isnan().any()
        return output

    monkeypatch.setattr(PagedRunner, "run", reading)
    with failing("more than 1 read-backs"):
        mx.generate(tiny("llama").to(SIM), [[5]], 3, stop_token_ids=[])


def test_overwriting_a_buffer_in_flight_fails():
    buffer = torch.empty(4, pin_memory=True).zero_()
    x = buffer[:2].to(SIM, non_blocking=True)
    buffer += 1
    with failing("in flight"):
        x.cpu()
