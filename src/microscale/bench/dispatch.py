"""`microscale bench dispatch`: the expert-parallel all-to-all by format, beside plain PyTorch."""

import functools
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

from ..ops.codec import dequantize
from ..parallel import ExpertParallel
from ..parallel.communicator import process_group
from .measure import normal, sqnr
from .report import Table, from_json, to_json

_FORMATS = (None, "mxfp8", "mxfp6", "mxfp4", "nvfp4")


def run(device: str, quick: bool) -> Iterator[Table]:
    """Runs on torchrun's ranks if there are any, and otherwise starts two ranks on loopback."""
    if "RANK" in os.environ:
        with process_group(device) as own:
            table = _measure(own, quick)
            if dist.get_rank() == 0:
                yield table
        return
    with tempfile.TemporaryDirectory() as name:
        threads = str(max(torch.get_num_threads() // 2, 1))
        shared = os.environ | {"WORLD_SIZE": "2", "OMP_NUM_THREADS": threads}
        shared.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
        command = [sys.executable, "-m", __name__, name, device, "quick" * quick]
        ranks = [
            subprocess.Popen(command, env=shared | {"RANK": rank, "LOCAL_RANK": rank})
            for rank in "01"
        ]
        if any([rank.wait() for rank in ranks]):  # noqa: C419 (the list waits for both ranks)
            raise OSError("a rank of the benchmark failed, for the reason above")
        yield from from_json((Path(name) / "result").read_text(encoding="utf-8"))


def _torch_dispatch(x: Tensor, ids: Tensor, experts: int, by_expert: bool) -> Tensor:
    """Sends each bfloat16 token once to each rank that needs it, in unchecked plain PyTorch."""
    ranks, per_rank = dist.get_world_size(), experts // dist.get_world_size()
    is_needed = ids.new_zeros(len(ids), ranks, dtype=torch.bool).scatter_(1, ids // per_rank, True)
    order, sent = is_needed.T.nonzero()[:, 1], is_needed.sum(0)
    received = torch.empty_like(sent)
    dist.all_to_all_single(received, sent)
    splits, outputs = (received.tolist(), sent.tolist()), []
    for part in (x, ids):
        outputs.append(part.new_empty(sum(splits[0]), part.shape[1]))
        dist.all_to_all_single(outputs[-1], part.index_select(0, order), *splits)
    if not by_expert:
        return outputs[0]
    rows, slots = (outputs[1] // per_rank == dist.get_rank()).nonzero().unbind(1)
    return outputs[0].index_select(0, rows[outputs[1][rows, slots].argsort(stable=True)])


def _measure(device: torch.device, quick: bool) -> Table:
    tokens, hidden, top_k, rounds = (16, 256, 2, 3) if quick else (128, 7168, 8, 200)
    rank, ranks = dist.get_rank(), dist.get_world_size()
    experts = -(-256 // ranks) * ranks
    x, generator = normal(tokens, hidden, seed=rank).to(device), torch.Generator().manual_seed(rank)
    scores = torch.rand(rounds, tokens, experts, generator=generator)
    choices = scores.topk(top_k).indices.to(device)
    exchanges = {format: ExpertParallel(experts, format) for format in _FORMATS}

    baseline = functools.partial(_torch_dispatch, x, experts=experts)
    jobs: dict[tuple[str, str | None], Callable[[Tensor], object]] = {
        ("PyTorch", None): functools.partial(baseline, by_expert=True),
        ("PyTorch, not laid out by expert", None): functools.partial(baseline, by_expert=False),
    }
    jobs |= {("microscale", f): functools.partial(ep.dispatch, x) for f, ep in exchanges.items()}
    times: dict[tuple[str, str | None], list[float]] = {key: [] for key in jobs}
    shuffler = random.Random(0)  # Every rank must run the jobs in the same order.
    for ids in choices:
        for key in shuffler.sample(list(jobs), len(jobs)):
            dist.barrier()
            start = time.perf_counter()
            jobs[key](ids)
            if device.type == "cuda":
                torch.cuda.synchronize()
            times[key].append(time.perf_counter() - start)

    title = f"Dispatch of {tokens} tokens of {hidden}, top-{top_k} of {experts}, on {ranks} ranks"
    table = Table(title, ["Times include quantizing. Bytes are one rank's, to the others."])
    exact = _torch_dispatch(x, choices[0], experts, by_expert=True)
    medians = {key: statistics.median(seconds) for key, seconds in times.items()}
    for (kernel, format), seconds in medians.items():
        nbytes = error = None
        if kernel == "microscale":
            nbytes = exchanges[format]._dispatcher.comm.bytes_sent / rounds / 1e3
            routed = exchanges[format].dispatch(x, choices[0]).tokens
            error = sqnr(exact, dequantize(routed) if format else routed)
        table.add(
            kernel=kernel,
            format=format or "bfloat16",
            microseconds=1e6 * seconds,
            kilobytes=nbytes,
            sqnr_db=error,
            over_bfloat16=medians["microscale", None] / seconds,
        )
    return table


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    with process_group(sys.argv[2], f"file://{folder / 'store'}") as own_device:
        result = to_json([_measure(own_device, bool(sys.argv[3]))], torch.device("cpu"))
        if dist.get_rank() == 0:
            (folder / "result").write_text(result, encoding="utf-8")
