"""The capabilities of each GPU architecture. This module does not import triton."""

import functools
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class GpuTarget:
    name: str  # The compiler's name for the architecture, such as "sm_90" or "gfx950".
    sms: int = 132  # Streaming multiprocessors, or compute units on AMD.

    @property
    def capability(self) -> int:
        """NVIDIA's compute capability, such as 90, or 0 for an AMD GPU."""
        return int(self.name[3:]) if self.name.startswith("sm_") else 0

    @property
    def is_supported(self) -> bool:
        return self.capability >= 80 or self.name.startswith("gfx")

    @property
    def has_fp8(self) -> bool:
        """Whether tensor cores take OCP's E4M3. gfx942's FP8 has a different exponent bias."""
        return self.capability >= 89 or self.name == "gfx950"

    @property
    def has_block_scales(self) -> bool:
        """Whether `tl.dot_scaled` compiles to a block-scaled MMA, and is not emulated."""
        return self.capability // 10 == 10 or self.name == "gfx950"

    @property
    def shared_bytes(self) -> int:
        """The shared memory limit of a thread block. Unlisted GPUs get a lower bound."""
        kibibytes = {"sm_80": 163, "sm_90": 227, "sm_100": 227, "gfx950": 160}
        return kibibytes.get(self.name, 99 if self.capability else 64) << 10


@functools.cache
def gpu_target(device: torch.device) -> GpuTarget:
    gpu = torch.cuda.get_device_properties(device)
    name = gpu.gcnArchName.partition(":")[0] if torch.version.hip else f"sm_{gpu.major}{gpu.minor}"
    return GpuTarget(name, gpu.multi_processor_count)
