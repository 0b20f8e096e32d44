"""The parts of `make gpu-check` that run a whole model, or a rank of expert parallelism."""

import os
import statistics
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor

from ..backends import CPU, backend_for, use_backend
from ..ops.codec import prepare, quantize
from ..ops.experts import moe
from ..parallel import ExpertParallel
from .measure import normal, sqnr
from .report import Table

# On a CPU these log-probabilities have 54 dB, and 29 if one layer's attention is wrong.
_LEAST_MODEL_DB = 38
_LEAST_LAYER_DB = 40


def time_model(device: torch.device, quick: bool) -> Iterator[Table]:
    table = Table("A small Qwen3-MoE in mxfp4_moe; rows are sequences, and prefill is included")
    # The engine asks the backend whether its kernels can be captured.
    with mock.patch.object(backend_for(device), "FITS_CUDA_GRAPHS", False):
        _add_rows(table, _packed_model(device, quick), quick, mode="without graphs")
    yield table
    table = Table(table.title)
    _add_rows(table, _packed_model(device, quick), quick, mode="with graphs")
    yield table


def time_experts_on_cpu(device: torch.device, quick: bool) -> Iterator[Table]:
    from ..models.host_experts import keep_on_host

    table, model = Table("The same model, with its experts on the CPU"), _packed_model(CPU, quick)
    for layer in model.model.layers:
        keep_on_host(layer.mlp.experts)
    _add_rows(table, model.to(device), quick, mode="experts on the CPU")
    yield table


def _packed_model(device: torch.device, quick: bool) -> Any:
    """Packs random weights. Loading a checkpoint would need packages that the machine may lack."""
    from transformers import AutoModelForCausalLM, Qwen3MoeConfig

    from ..models.packing import pack_model
    from ..models.recipe import to_recipe

    sizes = (64, 32, 1, 4, 2, 2, 32, 128) if quick else (1024, 512, 4, 16, 4, 16, 128, 4096)
    names = "hidden_size moe_intermediate_size num_hidden_layers num_experts num_experts_per_tok"
    names += " num_attention_heads head_dim vocab_size"
    settings: dict[str, Any] = dict(zip(names.split(), sizes, strict=True))
    config = Qwen3MoeConfig(**settings, num_key_value_heads=2, initializer_range=sizes[0] ** -0.5)
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).to(device).eval()
    pack_model(model, to_recipe("mxfp4_moe"), "nearest")
    return model


def _add_rows(table: Table, model: Any, quick: bool, mode: str) -> None:
    """Compares with transformers' own forward pass on the reference backend's GEMMs."""
    from ..models.generation import decoder_in_use, generate

    # The engine goes around a kernel that fails its probe, or a capture that fails. Here that would
    # hide the fault behind a right result.
    warnings.filterwarnings("error", ".*without a CUDA graph")
    decoder, has_graphs = decoder_in_use(model), model.device != CPU and "without" not in mode
    notes = [note for note in decoder.split("; ")[1:] if "experts" not in note or "CPU" not in mode]
    if notes or not decoder.startswith("lean") or ("CUDA graphs" in decoder) != has_graphs:
        raise RuntimeError(f"{mode}, the decoder is {decoder}")
    table.notes.append(f"The decoder is {decoder}.")

    for rows, length, new in [(1, 3, 3)] if quick else [(1, 300, 64), (16, 19, 64)]:
        prompts = torch.randint(model.config.vocab_size, (rows, length))
        run = partial(generate, model, prompts.tolist(), new, stop_token_ids=[])
        out, seconds = _timed(run, model.device, 0 if quick else 3)
        ids = torch.cat([prompts, torch.tensor(out.token_ids)], 1).to(model.device)
        with use_backend("reference"), torch.no_grad():
            logprobs = model(ids).logits[:, length - 1 : -1].float().log_softmax(-1)
        expected = logprobs.gather(2, ids[:, length:, None])[..., 0].cpu()
        error = sqnr(expected, torch.tensor(out.logprobs))
        speed = rows * new / seconds
        table.add(mode=mode, rows=rows, tokens_per_s=speed, sqnr_db=error, least_db=_LEAST_MODEL_DB)


def _timed(run: Callable[[], Any], device: torch.device, repeats: int) -> tuple[Any, float]:
    """Returns the last result, and the median time after a first run that compiles."""
    times = []
    for _ in range(1 + repeats):
        start, result = time.perf_counter(), run()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        times.append(time.perf_counter() - start)
    return result, statistics.median(times[-max(repeats, 1) :])


def time_one_rank(device: torch.device, quick: bool) -> Iterator[Table]:
    """With one rank nothing crosses a link, so this shows the cost of the calls themselves."""
    backend = dist.get_default_backend_for_device(device)
    os.environ.setdefault(f"{backend.upper()}_SOCKET_IFNAME", "lo")
    store = dist.HashStore()  # type: ignore[attr-defined]
    dist.init_process_group(backend, store=store, rank=0, world_size=1)
    tokens, experts, hidden = (2, 2, 32) if quick else (16, 8, 1024)
    stacks = [normal(experts, n * hidden, hidden, seed=n).to(device) / 32 for n in (2, 1)]
    gate_up, down = (prepare(quantize(stack, "mxfp4")) for stack in stacks)
    x = normal(tokens, hidden).to(device)
    weights, ids = normal(tokens, experts, seed=3).to(device).float().softmax(-1).topk(2)
    with use_backend("reference"):
        expected = moe(x, gate_up, down, ids, weights, out_dtype=torch.float32)

    def round_trip(ep: ExpertParallel) -> Tensor:
        routed = ep.dispatch(x, ids)
        return ep.combine(routed.tokens, routed, weights)

    calls: dict[str, tuple[Callable[[], Tensor], Tensor]] = {
        "moe alone": (partial(moe, x, gate_up, down, ids, weights), expected)
    }
    for label, capacity in (("", None), (", with a capacity", tokens)):
        ep = ExpertParallel(experts, capacity=capacity)
        calls[f"moe{label}"] = partial(ep.moe, x, gate_up, down, ids, weights), expected
        calls[f"dispatch and combine{label}"] = partial(round_trip, ep), x * weights.sum(1, True)
    table = Table(f"One rank of {backend}, with {tokens} tokens of {hidden}")
    for job, (call, exact) in calls.items():
        result, seconds = _timed(call, device, 0 if quick else 20)
        error = sqnr(exact, result)
        table.add(job=job, microseconds=1e6 * seconds, sqnr_db=error, least_db=_LEAST_LAYER_DB)
    yield table
    dist.destroy_process_group()
