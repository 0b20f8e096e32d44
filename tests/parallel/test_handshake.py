"""Payloads that travel inside the handshake, and those that follow it."""

import random
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import microscale as mx
from microscale.parallel import ExpertParallel, communicator
from microscale.parallel.communicator import Communicator, Payload
from microscale.parallel.handshake import HEADER_BYTES, Call
from microscale.parallel.messages import BufferPool, Message


def count_collectives(comm):
    phases, start = [], comm._start
    comm._start = lambda phase, *arguments: phases.append(phase) or start(phase, *arguments)
    return phases


def test_collectives_in_a_layer(on_ranks):
    def run(rank):
        ep, x, ids = ExpertParallel(2, "mxfp4"), torch.randn(5, 64), torch.randint(2, (5, 2))
        stacks = [mx.quantize(torch.randn(1, *shape), "mxfp4") for shape in [(64, 64), (64, 32)]]
        phases, counts = count_collectives(ep._dispatcher.comm), []
        routed = ep.dispatch(x, ids)
        counts.append(len(phases))
        ep.combine(mx.dequantize(routed.tokens), routed, torch.ones(5, 2))
        counts.append(len(phases) - sum(counts))
        ep.moe(x, *stacks, ids, torch.ones(5, 2))
        return [*counts, len(phases) - sum(counts)]

    assert on_ranks(2, run) == [[1, 2, 2]] * 2


# The smallest slot is that of NCCL, which sends no message shorter than its receiver expects.
@pytest.mark.parametrize(("ranks", "room"), [(1, 900), (2, 900), (3, 0), (4, 5000)])
def test_every_mix_of_inline_and_later_payloads(on_ranks, ranks, room):
    def run(rank):
        comm, shared = Communicator(None), random.Random(0)
        comm._slot_bytes, phases, kept = HEADER_BYTES + room, count_collectives(comm), []
        for turn in range(60):
            width = shared.choice([16, 48, 512, 528])
            most = room // width + shared.choice([-2, -1, 0, 1])
            draws = [0, max(most, 0), shared.randint(0, max(most, 0))]
            traffic = [shared.choices(draws, k=ranks) for _ in range(ranks)]
            generator = torch.Generator().manual_seed(turn)
            rows = [torch.randint(256, (sum(t), width), generator=generator) for t in traffic]
            own, counts = rows[rank].byte(), traffic[rank]
            call = Call("test", is_blocking=shared.randrange(8 * ranks) != rank)
            payload = Payload("test", Message([own], comm.buffers), torch.arange(len(own)), counts)
            received, arriving = comm.exchange(call, payload)
            assert received == [sent[rank] for sent in traffic]
            expected = [r.split(sent)[rank] for r, sent in zip(rows, traffic, strict=True)]
            kept.append((arriving.wait(), torch.cat(expected).byte()))
        assert all(torch.equal(*pair) for pair in kept)
        return phases.count("test")

    (later,) = set(on_ranks(ranks, run))
    assert later == 60 if room == 0 else 5 < later < 55


def test_an_error_beside_a_payload_that_fills_the_slot(on_ranks):
    def run(rank):
        ep, ids = ExpertParallel(2), torch.zeros(1000, 1).long()
        x = torch.randn(1000, 1024)
        with pytest.raises(ValueError, match="odd"):
            if rank:
                ep.dispatch(x, ids)
            else:
                call = Call("dispatch")
                call.error = ValueError("odd" + '\0\n\u00e9"' * 999)
                ep._dispatcher.comm.handshake(call)
        routed = ep.start_dispatch(x, ids).wait() if rank else ep.dispatch(x, ids)
        assert torch.equal(routed.tokens, x.repeat(2 - 2 * rank, 1))

    on_ranks(2, run)


def test_an_earlier_header_does_not_pass_for_a_new_one(on_ranks):
    def run(rank):
        ep, x, ids = ExpertParallel(2), torch.randn(3, 32), torch.tensor([[0], [1], [1]])
        for _ in range(3):
            ep.dispatch(x, ids)
        if rank:
            out, nothing = torch.empty(1 << 16, dtype=torch.uint8), torch.empty(0).byte()
            dist.all_to_all_single(out, nothing, [len(out), 0], [0, 0])
        else:
            with pytest.raises(ValueError, match="rank 1 ran some other collective"):
                ep.dispatch(x, ids)

    on_ranks(2, run)


def test_a_view_keeps_its_buffer_on_loan():
    pool = BufferPool()
    view = pool.array(1 << 20)[5:][::2]
    address = view.ctypes.data - 5
    assert pool.array(1 << 20).ctypes.data != address
    del view
    assert address in [array.ctypes.data for array in [pool.array(1 << 20) for _ in range(2)]]


CUT_CABLE = """
import subprocess, torch, torch.distributed as dist
from microscale.parallel import ExpertParallel

dist.init_process_group("gloo")
rank, ep = dist.get_rank(), ExpertParallel(2, timeout=2.0)
x, ids = torch.randn(300, 1024), torch.arange(2).expand(300, 2)
dist.barrier()
routed = ep.dispatch(x, ids)
print(torch.equal(ep.combine(routed.tokens, routed, torch.ones(300, 2)), 2 * x), flush=True)
try:
    for turn in range(3):
        if (rank, turn) == (1, 1):
            subprocess.run(["ip", "link", "set", "cable1", "down"], check=True)
        ep.dispatch(x, ids)
except RuntimeError as error:
    print(error, flush=True)
dist.destroy_process_group()
"""


def test_between_two_network_namespaces_until_the_cable_is_cut():
    script = Path(__file__).parents[2] / "benchmarks" / "two_namespaces.sh"
    probe = "PATH=$PATH:/usr/sbin:/sbin unshare --map-root-user --net ip link add type veth"
    if subprocess.run(probe, shell=True, capture_output=True).returncode:
        pytest.skip("this system does not let us make a network namespace with a virtual cable")
    command = [script, sys.executable, "-c", CUT_CABLE]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("True") == 2
    for rank in range(2):
        assert f"rank {rank} failed while agreeing on the sizes for dispatch: no answer in 2 s" in (
            done.stdout
        )


def test_a_wait_on_a_gpu_polls_and_aborts_the_group_before_its_watchdog_would(on_ranks):
    def run(rank):
        ep, x, ids = ExpertParallel(2, timeout=1.0), torch.randn(3, 32), torch.ones(3, 1).long()
        dist.barrier()
        with mock.patch.object(communicator, "_is_queued_on_a_gpu", lambda out: True):
            assert torch.equal(ep.dispatch(x, ids).tokens, x.repeat(2 * rank, 1))
            stalled = mock.Mock()
            stalled.all_to_all_single().is_completed.return_value = False
            ep._dispatcher.comm._group = stalled
            with pytest.raises(RuntimeError, match="no answer in 1 s"):
                ep.dispatch(x, ids)
        stalled.abort.assert_called_once()
        stalled.all_to_all_single().wait.assert_not_called()

    on_ranks(2, run)


def test_the_handshake_follows_the_tensors_device(on_ranks):
    """The meta device stands in for a GPU, on a group that cannot send from the CPU."""

    def run(rank):
        ep, other = ExpertParallel(2), Communicator(None)
        ep._dispatcher.comm._device_types = other._device_types = ["cuda", "meta"]
        ep._dispatcher.comm.exchange = lambda *_: 1 / 0
        with pytest.raises(ZeroDivisionError):  # The tokens are wrong, but the ids have a device.
            ep.dispatch("text", torch.zeros(3, 1, device="meta").long())
        other.follow(torch.ones(1))
        assert other.device.type == "meta" and Communicator(None).device.type == "cpu"

    on_ranks(1, run)
