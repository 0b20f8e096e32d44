"""Runs the same tasks on several models, one in memory at a time."""

import dataclasses
import gc
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import lm_eval
import numpy as np
import torch
from lm_eval.defaults import DEFAULT_OTHER_SEED, DEFAULT_RANDOM_SEED
from lm_eval.tasks import TaskManager

from ..accuracy.comparison import as_recipe
from ..checkpoints import (
    Checkpoint,
    HubOptions,
    Stages,
    check_options,
    layers_to_offload,
    load_weights,
    means_exact,
    offloads_experts,
)
from ..models.engine.options import check_cache_options, set_default_cache_format
from ..verbs import open_to_load
from .harness import EngineModel
from .scores import Run, Score, side_by_side

_BOOTSTRAP_ROUNDS = 1000


class Models(NamedTuple):
    names: list[str]  # After the first, a name may be that of a recipe for the first.
    activation_format: str | None
    kv_cache_format: str | None
    requantize: bool
    device: str
    hub: HubOptions
    experts_device: str | None = None


class Tasks(NamedTuple):
    names: list[str]
    include_path: Path | None
    limit: int | None
    num_fewshot: int | None
    apply_chat_template: bool


def run_tasks(models: Models, tasks: Tasks, stage: Stages) -> list[Score]:
    sources = list(_open(models))
    manager = _manager(tasks)
    runs = []
    for name in models.names:
        source, activation_format, device = sources.pop(0)
        loaded = _load_tasks(manager, tasks.names)  # A task keeps its last model's answers.
        if tasks.apply_chat_template and not source.tokenizer().chat_template:
            raise ValueError(f"{name} has no chat template; leave --apply-chat-template out")
        progress = stage(f"Loading {name}")
        model = load_weights(source, activation_format, device, progress, models.experts_device)
        if any(stored.is_packed for stored in source.tensors.values()) or len(models.names) == 1:
            set_default_cache_format(model, models.kv_cache_format)
        results = lm_eval.simple_evaluate(
            EngineModel(name, model, source.tokenizer(), stage),
            tasks=_outermost(loaded),
            task_manager=manager,
            num_fewshot=tasks.num_fewshot,
            limit=tasks.limit,
            apply_chat_template=tasks.apply_chat_template,
            bootstrap_iters=_BOOTSTRAP_ROUNDS,
        )
        runs.append(Run(name, results["results"], results["samples"]))
        del model, source, results
        gc.collect()
    return side_by_side(runs, loaded["tasks"], loaded["groups"])


def _open(models: Models) -> Iterator[tuple[Checkpoint, str | None, str]]:
    """Opens every model first, so that a mistake in the last does not waste the others' time.

    It yields each with its activation format and its device.
    """
    first, wanted = models.names[0], models.activation_format
    check_options(None, None if means_exact(wanted) else wanted, models.device, None)
    check_cache_options(models.kv_cache_format)
    offloads = offloads_experts(models.device, models.experts_device)
    recipes = [None, *map(as_recipe, models.names[1:])]
    if models.requantize and not any(recipes):
        raise ValueError("requantizing needs a recipe to name the new formats; give one as well")
    any_packed = False
    for name, recipe in zip(models.names, recipes, strict=True):
        is_first = recipe is not None or name == first
        source, format = open_to_load(
            first if is_first else name,
            recipe,
            "cpu" if offloads else models.device,
            activation_format=wanted,
            requantize=models.requantize and recipe is not None,
            mxfp6_proposal=False,
            hub=models.hub if is_first else dataclasses.replace(models.hub, revision=None),
        )
        is_packed = any(stored.is_packed for stored in source.tensors.values())
        any_packed |= is_packed
        # An original that the others are measured against has no packed experts to offload.
        is_on_host = offloads and not is_packed and len(models.names) > 1
        if offloads and not is_on_host:
            layers_to_offload(source)
        yield source, format if is_packed else None, "cpu" if is_on_host else models.device
    if wanted is not None and not means_exact(wanted) and not any_packed:
        raise ValueError("--activation-format applies to packed weights; give a recipe as well")
    if models.kv_cache_format and not any_packed and len(models.names) > 1:
        raise ValueError("among several models, --kv-cache-format applies to the packed ones only")


def _manager(tasks: Tasks) -> Any:
    """Indexes lm-eval's own tasks only if they may be needed, since that takes many seconds."""
    manager = TaskManager(include_path=tasks.include_path, include_defaults=False)
    entries = [manager.task_index.get(name) for name in tasks.names]
    if all(Path(name).is_file() or entry for name, entry in zip(tasks.names, entries, strict=True)):
        groups = [manager.task_index[name].cfg for name in manager.all_groups]
        members = [member for group in groups for member in group.get("task", ())]
        if all(isinstance(member, str) and member in manager.task_index for member in members):
            return manager
    manager = TaskManager(include_path=tasks.include_path)
    for name in tasks.names:
        if name not in manager.task_index and not Path(name).is_file():
            raise ValueError(f"{name!r} is neither a file nor a task that `lm-eval ls tasks` lists")
    return manager


def _load_tasks(manager: Any, names: list[str]) -> Any:
    # Some tasks shuffle as they load, and lm-eval seeds before it loads them.
    random.seed(DEFAULT_RANDOM_SEED)
    np.random.seed(DEFAULT_OTHER_SEED)
    torch.manual_seed(DEFAULT_OTHER_SEED)
    try:
        return manager.load(names)
    except Exception as error:  # A task is a program, which downloads its data too.
        raise ValueError(f"cannot load {', '.join(names)}: {error!r}") from error


def _outermost(loaded: Any) -> list[Any]:
    inner = {child for children in loaded["group_map"].values() for child in children}
    return [
        item for name, item in (loaded["groups"] | loaded["tasks"]).items() if name not in inner
    ]
