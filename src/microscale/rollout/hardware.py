"""Whether a device has MX instructions, and what our kernels make of it."""

import torch

from ..backends import backend_for


def describe_hardware(device: torch.device) -> str:
    if device.type == "meta":
        raise ValueError("device is 'meta', which holds no weights; try 'cpu'")
    kernels, hardware, are_used = backend_for(device).describe(device), None, False
    if device.type == "cuda" and torch.version.hip:
        are_used = torch.cuda.get_device_properties(device).gcnArchName.startswith("gfx950")
        hardware = "CDNA 4" if are_used else None
    elif device.type == "cuda":
        major, _ = torch.cuda.get_device_capability(device)
        hardware, are_used = "Blackwell" if major >= 10 else None, major == 10
    elif device.type == "npu" and "950" in torch.get_device_module(device).get_device_name(device):
        hardware = "Ascend 950"
    if hardware is None:
        return f"{device} has no MX instructions, and runs software kernels: {kernels}"
    if are_used and kernels.startswith("triton"):
        return f"{device} has MX instructions ({hardware}), for MX activations: {kernels}"
    return f"{device} has MX instructions ({hardware}), but runs software kernels: {kernels}"
