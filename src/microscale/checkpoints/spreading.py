"""Loads a model with its experts spread over the ranks of a process group."""

from typing import Any

import torch
import torch.distributed as dist

from ..formats import get_activation_format
from ..models.distributed import DistributedExperts
from ..models.modules import PackedExperts
from ..parallel.courier import Courier
from ..parallel.wire import Wire
from .checkpoint import Checkpoint
from .loading import fill
from .progress import Progress, no_progress
from .transforms import with_experts


def fill_spread(
    source: Checkpoint,
    activation_format: str | None,
    device: torch.device | str,
    group: Any,
    progress: Progress = no_progress,
) -> Any:
    """As `fill`. Tokens travel in the format that the experts would round them to, if any."""
    stacks = [source.tensors[name] for name, w in source.packable.items() if w.kind == "experts"]
    if not stacks or not all(stored.is_packed for stored in stacks):
        raise ValueError(
            f"expert parallelism needs packed experts, which {source.name} lacks; "
            "a recipe such as mxfp4_moe packs them"
        )
    counts, wire = {stored.shape[0] for stored in stacks}, Wire(group)
    top_k = getattr(source.skeleton.config.get_text_config(), "num_experts_per_tok", None)
    if len(counts) > 1 or not isinstance(top_k, int):
        raise ValueError(f"the layers of {source.name} do not all route alike")
    if min(counts) < wire.ranks:
        raise ValueError(f"{source.name} has {min(counts)} experts, too few for {wire.ranks} ranks")

    rounding = activation_format or source.record.activation_format
    courier = Courier(wire, min(counts), get_activation_format(rounding))
    model = fill(with_experts(source, courier.shares.own), activation_format, device, progress)
    for name, module in list(model.named_modules()):
        if isinstance(module, PackedExperts):
            model.set_submodule(name, DistributedExperts(module, courier, top_k, name).eval())
    dist.barrier(group)  # under the group's own, longer timeout, since ranks load at their own pace
    return model
