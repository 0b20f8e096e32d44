"""`microscale bench moe`: a whole expert layer."""

from collections.abc import Iterator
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
    dense = [matrix.float().repeat(experts, 1, 1) for matrix in matrices]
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
        routing = (ids, logits.softmax(-1))
        plain = partial(_plain_moe, x.float(), *dense, *routing)
        exact = plain()

        # Kernel, weights, activations, bytes of all the experts, job and SQNR.
        entries = [("PyTorch", "float32", "float32", sum(w.nbytes for w in dense), Job(plain))]
        errors: list[float | None] = [None]
        for name, activations in _PAIRS:
            product = partial(moe, x, *packed[name], *routing, activation_format=activations)
            nbytes = sum(w.nbytes for w in packed[name])
            entries.append(("microscale", name, activations or "bf16", nbytes, Job(product)))
            errors.append(sqnr(exact, product()))
        if loaded:
            inputs = (x, x[:, :inner])
            graphs = [
                ggml.Product(a, w, expert_ids=ids) for a, w in zip(inputs, loaded, strict=True)
            ]
            both = Job(partial(_run_all, graphs))
            entries.append(("llama.cpp", "mxfp4", "int8", sum(w.nbytes for w in loaded), both))
            errors.append(None)

        times = race([entry[-1] for entry in entries], seconds)
        touched = len(ids.unique()) / experts
        for entry, error, time in zip(entries, errors, times, strict=True):
            kernel, name, label, nbytes, _ = entry
            table.add(
                kernel=kernel,
                weights=name,
                activations=label,
                rows=tokens,
                microseconds=time * 1e6,
                gb_per_s=touched * nbytes / time / 1e9,
                gop_per_s=2 * ids.numel() * 3 * hidden * inner / time / 1e9,
                sqnr_db=error,
                over_llama_cpp=times[-1] / time if loaded else None,
                over_float32=times[0] / time,
            )
    return table


def _run_all(graphs: list[ggml.Product]) -> None:
    for graph in graphs:
        graph.run()
