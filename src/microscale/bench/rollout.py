"""`microscale bench rollout`: syncing an RL policy's weights, and sampling a batch from it."""

import copy
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from ..checkpoints import open_checkpoint
from ..models.recipe import to_recipe
from ..rollout import Engine, dither
from ..torch_private import copy_all
from ..verbs import load
from .measure import Job, growth_in_megabytes, time_jobs
from .report import Table
from .subject import DEFAULT_MODEL, sample_text

_SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def run(
    name: str | None,
    recipes: Sequence[str],
    activations: str | None,
    device: torch.device,
    quick: bool,
) -> Iterator[Table]:
    recipes = recipes or ["mxfp8"]
    yield _syncing(name or DEFAULT_MODEL, recipes, device, quick)
    yield _sampling(name or _SMALL_MODEL, recipes, activations, device, quick)


def _syncing(name: str, recipes: Sequence[str], device: torch.device, quick: bool) -> Table:
    # Copy the policy, so that its weights are ordinary memory and not a mapped file.
    policy = copy.deepcopy(load(name, None, device, torch.bfloat16))
    weights = list(policy.requires_grad_(False).parameters())
    targets = [weight.clone() for weight in weights]
    table = Table(f"Syncing {name}")
    table.notes.append(f"The largest tensor has {max(w.nbytes for w in weights) / 1e6:.0f} MB.")
    table.notes.append("Memory is the most that this process grew during the first sync.")

    def copy_weights() -> None:
        copy_all(targets, weights)
        targets[-1].cpu()  # This waits for the device.

    for recipe in recipes:
        sync = functools.partial(Engine(policy, recipe).update_weights, policy.state_dict())
        grown = growth_in_megabytes(sync, at_peak=True)
        ours, plain = time_jobs([Job(sync), Job(copy_weights)], 0 if quick else 5)
        table.add(engine="microscale", weights=Path(recipe).stem, seconds=ours, megabytes=grown)
        table.add(engine="a plain copy", weights="bfloat16", seconds=plain)
    return table


def _sampling(
    name: str, recipes: Sequence[str], activations: str | None, device: torch.device, quick: bool
) -> Table:
    prompts, samples, length, steps = (2, 2, 4, 2) if quick else (4, 8, 32, 64)
    text = sample_text(open_checkpoint(name).tokenizer())
    batch = [text[i * length :][:length] for i in range(prompts) for _ in range(samples)]
    dtypes = {"bfloat16": torch.bfloat16, "float32": torch.float32}
    policies = {label: load(name, None, device, dtype) for label, dtype in dtypes.items()}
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
            own = dataclasses.replace(to_recipe(recipe), activation_format=activations)
            engine = Engine(policy, own)
            jobs["microscale", Path(recipe).stem, dtype] = functools.partial(ours, engine, policy)
        jobs["transformers", dtype, dtype] = functools.partial(theirs, policy)
    times = dict(zip(jobs, time_jobs(list(map(Job, jobs.values())), 0), strict=True))
    peer = min(times["transformers", dtype, dtype] for dtype in policies)

    sizes = f"{prompts} prompts of {length} tokens, {samples} times {steps} tokens each."
    note = f"Ours has {activations or 'exact'} activations, and includes a sync."
    table = Table(f"Sampling from {name}", [sizes, note])
    for (sampler, weights, dtype), seconds in times.items():
        row = {"engine": sampler, "weights": weights, "policy": dtype, "seconds": seconds}
        table.add(**row, over_transformers=peer / seconds)
    return table
