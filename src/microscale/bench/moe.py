"""`microscale bench moe`: a whole expert layer."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ..ops.codec import quantize
from ..ops.experts import moe
from . import ggml
from .grouped import repeated
from .report import Table
from .timing import Job, normal, race, sqnr

_PAIRS = (
    ("mxfp4", "mxint8"),
    ("mxfp4", None),
    ("mxfp6", "mxint8"),
    ("mxfp6", None),
    ("mxfp8", None),
)


class _Layer(NamedTuple):
    model: str
    experts: int
    top_k: int
    hidden: int
    inner: int


class _Entry(NamedTuple):
    kernel: str
    weights: str
    activations: str
    nbytes: int  # of all the experts
    job: Job
    sqnr_db: float | None = None


def run(quick: bool) -> Iterator[Table]:
    if quick:
        yield _time_layer(_Layer("a toy", 8, 2, 128, 64), (1, 4), 0)
        return
    yield _time_layer(_Layer("Granite 3.1 1B-A400M", 32, 8, 1024, 512), (1, 16, 256), 4)
    yield _time_layer(_Layer("Qwen3-30B-A3B", 128, 8, 2048, 768), (1, 16, 256), 4)


def _plain_moe(x: Tensor, gate_up: Tensor, down: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    total = torch.zeros_like(x)
    for expert in ids.unique().tolist():
        tokens, slots = torch.nonzero(ids == expert, as_tuple=True)
        g, up = (x[tokens] @ gate_up[expert].T).chunk(2, dim=-1)
        results = (torch.nn.functional.silu(g) * up) @ down[expert].T
        total.index_add_(0, tokens, results * weights[tokens, slots, None])
    return total


def _time_layer(layer: _Layer, token_counts: tuple[int, ...], seconds: float) -> Table:
    model, experts, top_k, hidden, inner = layer
    table = Table(
        f"moe: a layer shaped like {model}'s ({top_k} of {experts} experts, H = {hidden}, "
        f"F = {inner}); rows are tokens"
    )
    matrices = (normal(2 * inner, hidden) / hidden**0.5, normal(hidden, inner) / inner**0.5)
    wide_gate_up, wide_down = (matrix.float().repeat(experts, 1, 1) for matrix in matrices)
    packed = {name: [repeated(quantize(m, name), experts) for m in matrices] for name, _ in _PAIRS}
    loaded = []
    if peer := ggml.installed():
        for matrix in matrices:
            blocks = peer.quantize(matrix.float(), "mxfp4").expand(experts, -1, -1)
            loaded.append(ggml.Weights(peer, blocks, "mxfp4", matrix.shape[1]))
        table.notes.append("llama.cpp is timed on its two products alone, with no gate or sum.")
    else:
        table.notes.append(ggml.MISSING)

    for tokens in token_counts:
        x = normal(tokens, hidden, seed=1)
        logits, ids = normal(tokens, experts, seed=2).float().topk(top_k)
        weights = logits.softmax(-1)
        # One token is too short a job, so a turn sends it to each of the other experts as well.
        routes = [ids] if tokens > 1 else list(torch.randperm(experts).view(-1, 1, top_k))

        plain = partial(_plain_moe, x.float(), wide_gate_up, wide_down)
        nbytes = wide_gate_up.nbytes + wide_down.nbytes
        exact = plain(ids, weights)
        entries = [_Entry("PyTorch", "float32", "float32", nbytes, _over(plain, routes, weights))]
        for name, activations in _PAIRS:
            gate_up, down = packed[name]
            product = partial(moe, x, gate_up, down, activation_format=activations)
            job, error = _over(product, routes, weights), sqnr(exact, product(ids, weights))
            nbytes = gate_up.nbytes + down.nbytes
            entries.append(_Entry("microscale", name, activations or "bf16", nbytes, job, error))
        if loaded:
            pairs = list(zip((x, x[:, :inner]), loaded, strict=True))
            graphs = [ggml.Product(a, w, expert_ids=route) for route in routes for a, w in pairs]
            job = Job(partial(_run_all, graphs), len(routes))
            entries.append(_Entry("llama.cpp", "mxfp4", "int8", sum(w.nbytes for w in loaded), job))

        times = race([entry.job for entry in entries], seconds)
        for entry, time in zip(entries, times, strict=True):
            table.add(
                kernel=entry.kernel,
                weights=entry.weights,
                activations=entry.activations,
                rows=tokens,
                microseconds=time * 1e6,
                gb_per_s=entry.nbytes * len(ids.unique()) / experts / time / 1e9,
                gop_per_s=2 * ids.numel() * 3 * hidden * inner / time / 1e9,
                sqnr_db=entry.sqnr_db,
                over_llama_cpp=times[-1] / time if loaded else None,
                over_float32=times[0] / time,
            )
    return table


def _over(layer: Callable[[Tensor, Tensor], Tensor], routes: list[Tensor], weights: Tensor) -> Job:
    return Job(lambda: [layer(ids, weights) for ids in routes], len(routes))


def _run_all(graphs: list[ggml.Product]) -> None:
    for graph in graphs:
        graph.run()
