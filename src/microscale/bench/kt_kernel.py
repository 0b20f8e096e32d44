"""KTransformers' MXFP4 experts, from `pip install --no-deps kt-kernel`, as a peer in `bench moe`.

Its workers spin while they wait, and would slow whatever else is timed. So it gets a process of its
own, which is this module.
"""

import importlib.util
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..numerics.scales import scale_values
from ..tensor import QuantizedTensor, format_of
from .measure import Job, time_jobs
from .report import Table

_KERNELS = ("AMXFP4_KGroup_MOE", "AVX2MXFP4_MOE")  # A build has those that its processor runs.


class Batch(NamedTuple):
    x: Tensor
    routes: list[Tensor]  # A timed job runs each of these expert ids once.
    weights: Tensor


class Layer(NamedTuple):
    """Every expert is a copy of one."""

    gate_up: QuantizedTensor
    down: QuantizedTensor
    experts: int
    batches: list[Batch]
    seconds: float
    threads: int


def time_kt_kernel(table: Table, layer: Layer) -> list[tuple[float, Tensor]]:
    """Returns each batch's seconds in the fastest kernel and its result, or adds a note why not."""
    if not importlib.util.find_spec("kt_kernel"):
        table.notes.append("kt-kernel is left out: `pip install --no-deps kt-kernel` adds it.")
        return []
    # Its caller spins too, so it may be faster with one worker fewer than there are cores.
    runs = []
    for threads in sorted({layer.threads, max(layer.threads - 1, 1)}):
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder) / "layer.pickle"
            file.write_bytes(pickle.dumps(layer._replace(threads=threads)))
            done = subprocess.run([sys.executable, "-m", __name__, file], capture_output=True)
            if done.returncode:
                reason = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
                table.notes.append(f"kt-kernel ended with {done.returncode}: {reason}")
                return []
            runs += pickle.loads(file.read_bytes())
    table.notes.append("kt-kernel has its fastest kernel and pool size, timed in other processes.")
    return [min(own, key=lambda result: result[0]) for own in zip(*runs, strict=True)]


def _kernels(layer: Layer) -> Iterator[Callable[[Batch, Tensor], Tensor]]:
    from kt_kernel import kt_kernel_ext as kt

    (hidden, inner), top_k = layer.down.shape, layer.batches[0].weights.shape[1]
    config = kt.moe.MOEConfig(layer.experts, top_k, hidden, inner, 0)
    pool, kept = kt.CPUInfer(layer.threads), []
    config.pool, config.max_len = pool.backend_, max(64, *(len(b.x) for b in layer.batches))
    settings = config.quant_config
    settings.bits, settings.group_size, settings.zero_point = 4, 32, False
    for name, q in (
        ("gate", layer.gate_up[:inner]),
        ("up", layer.gate_up[inner:]),
        ("down", layer.down),
    ):
        scales = scale_values(q.scales, format_of(q)).bfloat16()
        for field, part in (("projs", q.codes), ("scales", scales)):
            kept.append(part.repeat(layer.experts, 1, 1))
            setattr(config, f"{name}_{field}", [[expert.data_ptr() for expert in kept[-1]]])

    def finish(task: Any) -> None:
        pool.submit(task)
        pool.sync()

    places = torch.arange(layer.experts)
    for kind in filter(None, (getattr(kt.moe, name, None) for name in _KERNELS)):
        experts = kind(config)
        finish(experts.load_weights_task(places.data_ptr()))

        def forward(batch: Batch, ids: Tensor, experts: Any = experts) -> Tensor:
            out, count = torch.empty_like(batch.x), torch.tensor(len(ids), dtype=torch.int32)
            addresses = [part.data_ptr() for part in (ids, batch.weights, batch.x, out)]
            finish(experts.forward_task(count.data_ptr(), top_k, *addresses, False))
            return out

        yield forward


def _measure(forward: Callable[[Batch, Tensor], Tensor], batch: Batch, seconds: float) -> Any:
    def run() -> list[Tensor]:
        return [forward(batch, ids) for ids in batch.routes]

    return time_jobs([Job(run, len(batch.routes))], seconds)[0], run()[0]


if __name__ == "__main__":
    torch.set_num_threads(1)  # PyTorch's idle threads would spin against kt-kernel's.
    path = Path(sys.argv[1])
    given = pickle.loads(path.read_bytes())
    results = [
        [_measure(f, batch, given.seconds) for batch in given.batches] for f in _kernels(given)
    ]
    path.write_bytes(pickle.dumps(results))
