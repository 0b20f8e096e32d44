"""Whether a device has MX instructions, and what our kernels make of it."""

import torch

from ..backends import backend_for
from ..backends.gpus import gpu_target


def describe_hardware(device: torch.device) -> str:
    if device.type == "meta":
        raise ValueError("device is 'meta', which holds no weights; try 'cpu'")
    kernels, hardware, are_used = backend_for(device).describe(device), None, False
    if device.type == "cuda":
        gpu = gpu_target(device)
        hardware = "Blackwell" if gpu.capability >= 100 else {"gfx950": "CDNA 4"}.get(gpu.name)
        are_used = gpu.has_block_scales
    elif device.type == "npu" and "950" in torch.get_device_module(device).get_device_name(device):
        hardware = "Ascend 950"
    if hardware is None:
        return f"{device} has no MX instructions, and runs software kernels: {kernels}"
    if are_used and kernels.startswith("triton"):
        return f"{device} has MX instructions ({hardware}), for MX activations: {kernels}"
    return f"{device} has MX instructions ({hardware}), but runs software kernels: {kernels}"
