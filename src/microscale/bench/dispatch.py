"""Sending tokens to their experts' ranks, by format, beside plain PyTorch."""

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
from .report import Table, from_json, to_json
from .timing import normal, sqnr

_FORMATS = (None, "mxfp8", "mxfp6", "mxfp4", "nvfp4")


def run(device: str, quick: bool) -> Iterator[Table]:
    """Under torchrun, on its ranks; otherwise on two of our own, over loopback."""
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
        if any([rank.wait() for rank in ranks]):  # noqa: C419, since both must be waited for
            raise OSError("a rank of the benchmark failed, for the reason above")
        yield from from_json((Path(name) / "result").read_text(encoding="utf-8"))


def _plain(x: Tensor, ids: Tensor, experts: int, by_expert: bool) -> Tensor:
    """bfloat16, each token once to each rank that needs it, with nothing checked."""
    ranks, each = dist.get_world_size(), experts // dist.get_world_size()
    is_needed = ids.new_zeros(len(ids), ranks, dtype=torch.bool).scatter_(1, ids // each, True)
    order, sent = is_needed.T.nonzero()[:, 1], is_needed.sum(0)
    received = torch.empty_like(sent)
    dist.all_to_all_single(received, sent)
    splits, came = (received.tolist(), sent.tolist()), []
    for part in (x, ids):
        came.append(part.new_empty(sum(splits[0]), part.shape[1]))
        dist.all_to_all_single(came[-1], part.index_select(0, order), *splits)
    if not by_expert:
        return came[0]
    rows, slots = (came[1] // each == dist.get_rank()).nonzero().unbind(1)
    return came[0].index_select(0, rows[came[1][rows, slots].argsort(stable=True)])


def _measure(device: torch.device, quick: bool) -> Table:
    tokens, hidden, top_k, turns = (16, 256, 2, 3) if quick else (128, 7168, 8, 200)
    rank, ranks = dist.get_rank(), dist.get_world_size()
    experts = -(-256 // ranks) * ranks
    x, generator = normal(tokens, hidden, seed=rank).to(device), torch.Generator().manual_seed(rank)
    scores = torch.rand(turns, tokens, experts, generator=generator)
    choices = scores.topk(top_k).indices.to(device)
    exchanges = {format: ExpertParallel(experts, format) for format in _FORMATS}

    jobs: dict[tuple[str, str | None], Callable[[Tensor], object]] = {
        ("PyTorch", None): lambda ids: _plain(x, ids, experts, by_expert=True),
        ("PyTorch, not laid out by expert", None): lambda ids: _plain(x, ids, experts, False),
    }
    jobs |= {("microscale", f): functools.partial(ep.dispatch, x) for f, ep in exchanges.items()}
    times: dict[tuple[str, str | None], list[float]] = {key: [] for key in jobs}
    shuffler = random.Random(0)  # the same on every rank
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
    exact = _plain(x, choices[0], experts, by_expert=True)
    medians = {key: statistics.median(seconds) for key, seconds in times.items()}
    for (kernel, format), seconds in medians.items():
        nbytes = error = None
        if kernel == "microscale":
            nbytes = exchanges[format]._dispatcher.comm.bytes_sent / turns / 1e3
            came = exchanges[format].dispatch(x, choices[0]).tokens
            error = sqnr(exact, dequantize(came) if format else came)
        speed = medians["microscale", None] / seconds
        table.add(
            kernel=kernel,
            format=format or "bfloat16",
            microseconds=1e6 * seconds,
            kilobytes=nbytes,
            sqnr_db=error,
            over_bfloat16=speed,
        )
    return table


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    with process_group(sys.argv[2], f"file://{folder / 'store'}") as own_device:
        result = to_json([_measure(own_device, bool(sys.argv[3]))], torch.device("cpu"))
        if dist.get_rank() == 0:
            (folder / "result").write_text(result, encoding="utf-8")
