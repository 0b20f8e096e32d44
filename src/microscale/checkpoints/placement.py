"""Decides which of a checkpoint's tensors `experts_device` keeps in host memory."""

import torch

from ..models.experts import expert_weights, is_experts
from ..models.towers import in_tower, tower_names
from .checkpoint import Checkpoint

Device = torch.device | str


def offloads_experts(device: Device, experts_device: Device | None) -> bool:
    """Checks `experts_device`, and says whether the experts go on a device of their own."""
    if experts_device is None:
        return False
    if str(experts_device) != "cpu":
        raise ValueError(
            f"experts_device is {experts_device!r}, but must be 'cpu'; leave it out to put the "
            "experts with the rest of the model"
        )
    return torch.device(device).type != "cpu"


def layers_to_offload(source: Checkpoint) -> list[str]:
    """Names the text model's modules of routed experts, and raises unless all are packed."""
    towers = tower_names(source.skeleton)
    layers = {
        name: module
        for name, module in source.skeleton.named_modules(remove_duplicate=False)
        if is_experts(module) and not in_tower(name, towers)
    }
    if not layers:
        raise ValueError(
            f"{source.name} has no routed experts to keep on the CPU; leave out "
            "--experts-device (experts_device)"
        )
    for name in (f"{layer}.{own}" for layer, m in layers.items() for own in expert_weights(m)):
        # A tied weight is listed only under its first name.
        if (stored := source.tensors.get(name)) is None:
            continue
        if name not in source.packable:
            remedy = "microscale has no packed form of its layer, so leave that option out"
        elif stored.expanded_from:
            remedy = "give a recipe such as mxfp4_moe, with --requantize (requantize=True)"
        elif not stored.is_packed:
            remedy = "give a recipe that covers every expert, such as mxfp4_moe"
        else:
            continue
        raise ValueError(
            f"--experts-device (experts_device) needs packed experts, but {name} is "
            f"{stored.expanded_from or stored.format}; {remedy}"
        )
    return list(layers)
