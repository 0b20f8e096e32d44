"""Loads a model with its experts spread over the ranks of a process group."""

from typing import Any

import torch

from ..formats import get_activation_format
from ..models.distributed import distribute
from ..parallel.courier import Courier
from ..parallel.wire import Wire
from .checkpoint import Checkpoint
from .loading import fill
from .progress import Progress, no_progress
from .replicas import ReplicaCheck


def fill_spread(
    source: Checkpoint,
    activation_format: str | None,
    device: torch.device | str,
    group: Any,
    progress: Progress = no_progress,
) -> Any:
    """As `fill`. Tokens travel in the format that the experts would round them to, if any.

    Every rank raises if one fails, or if they do not all load the same model.
    """
    wire = Wire(group)
    with wire.sharing_errors():
        experts, top_k = _routing(source, wire.ranks)
        rounding = activation_format or source.record.activation_format
        courier = Courier(wire, experts, get_activation_format(rounding))
        check = ReplicaCheck(source, wire, courier.shares.runs)
    check.compare_headers()
    with wire.sharing_errors():
        check.hash_other_experts()
        model = fill(check.own_part(), activation_format, device, progress)
    check.compare_values()
    distribute(model, courier, top_k)
    return model


def _routing(source: Checkpoint, ranks: int) -> tuple[int, int]:
    """How many experts each layer has, and how many of them a token chooses."""
    stacks = [source.tensors[name] for name, w in source.packable.items() if w.kind == "experts"]
    if not stacks or not all(stored.is_packed for stored in stacks):
        raise ValueError(
            f"expert parallelism needs packed experts, which {source.name} lacks; "
            "a recipe such as mxfp4_moe packs them"
        )
    counts = {stored.shape[0] for stored in stacks}
    top_k = getattr(source.skeleton.config.get_text_config(), "num_experts_per_tok", None)
    if len(counts) > 1 or not isinstance(top_k, int):
        raise ValueError(f"the layers of {source.name} do not all route alike")
    if min(counts) < ranks:
        raise ValueError(f"{source.name} has {min(counts)} experts, too few for {ranks} ranks")
    return min(counts), top_k
