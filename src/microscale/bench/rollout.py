"""Reinforcement learning's two costs: syncing the weights, and sampling a batch."""

import copy
import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from ..checkpoints import open_checkpoint
from ..rollout import Engine, dither
from ..torch_private import copy_all
from ..verbs import load
from .generate import DEFAULT_MODEL, sample_text
from .memory import growth_in_megabytes
from .report import Table
from .timing import Job, race

_SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def run(
    name: str | None,
    recipes: Sequence[str],
    rounding: str | None,
    device: torch.device,
    quick: bool,
) -> Iterator[Table]:
    recipes = recipes or ["mxfp8"]
    yield _syncing(name or DEFAULT_MODEL, recipes, device, quick)
    yield _sampling(name or _SMALL_MODEL, recipes, rounding, device, quick)


def _syncing(name: str, recipes: Sequence[str], device: torch.device, quick: bool) -> Table:
    policy = copy.deepcopy(load(name, None, device, torch.bfloat16))  # not a mapped file's pages
    weights = list(policy.requires_grad_(False).parameters())
    targets = [weight.clone() for weight in weights]
    table = Table(f"Syncing {name}")
    table.notes.append(f"The largest tensor has {max(w.nbytes for w in weights) / 1e6:.0f} MB.")
    table.notes.append("Memory is the most that this process grew during the first sync.")

    def copy_weights() -> None:
        copy_all(targets, weights)
        targets[-1].cpu()  # waits for the device

    for recipe in recipes:
        sync = functools.partial(Engine(policy, recipe).update_weights, policy.state_dict())
        grown = growth_in_megabytes(sync, at_peak=True)
        ours, plain = race([Job(sync), Job(copy_weights)], 0 if quick else 5)
        table.add(engine="microscale", weights=Path(recipe).stem, seconds=ours, megabytes=grown)
        table.add(engine="a plain copy", weights="bfloat16", seconds=plain)
    return table


def _sampling(
    name: str, recipes: Sequence[str], rounding: str | None, device: torch.device, quick: bool
) -> Table:
    prompts, samples, length, steps = (2, 2, 4, 2) if quick else (4, 8, 32, 64)
    text = sample_text(open_checkpoint(name).tokenizer())
    batch = [text[i * length :][:length] for i in range(prompts) for _ in range(samples)]
    policies = {
        dtype: load(name, None, device, getattr(torch, dtype)) for dtype in ("bfloat16", "float32")
    }
    dither(policies["float32"])

    def ours(engine: Engine, policy: Any) -> None:
        engine.update_weights(policy.named_parameters())
        engine.generate(batch, steps, 1.0, [], routed_experts=False)

    def theirs(policy: Any) -> None:
        ids = torch.tensor(batch, device=device)
        options = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "eos_token_id": None}
        mask = torch.ones_like(ids)
        policy.generate(ids, attention_mask=mask, max_new_tokens=steps, do_sample=True, **options)

    jobs = {}
    for dtype, policy in policies.items():
        for recipe in recipes:
            engine = Engine(policy, recipe, activation_format=rounding)
            jobs["microscale", Path(recipe).stem, dtype] = functools.partial(ours, engine, policy)
        jobs["transformers", dtype, dtype] = functools.partial(theirs, policy)
    times = dict(zip(jobs, race(list(map(Job, jobs.values())), 0), strict=True))
    peer = min(times["transformers", dtype, dtype] for dtype in policies)

    table = Table(f"Sampling from {name}")
    table.notes.append(
        f"{prompts} prompts of {length} tokens, {samples} times {steps} tokens each."
    )
    table.notes.append(f"Ours has {rounding or 'exact'} activations, and includes a sync.")
    for (sampler, weights, dtype), seconds in times.items():
        row = {"engine": sampler, "weights": weights, "policy": dtype, "seconds": seconds}
        table.add(**row, over_transformers=peer / seconds)
    return table
