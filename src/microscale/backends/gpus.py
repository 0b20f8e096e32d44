"""What each kind of GPU can do. This needs no triton."""

import functools
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Target:
    name: str  # as compilers know it: "sm_90", "gfx950"
    processors: int = 132

    @property
    def capability(self) -> int:
        """NVIDIA's number for the architecture; 0 for others."""
        return int(self.name[3:]) if self.name.startswith("sm_") else 0

    @property
    def is_supported(self) -> bool:
        return self.capability >= 80 or self.name.startswith("gfx")

    @property
    def has_fp8(self) -> bool:
        """Whether tensor cores take OCP's E4M3. gfx942's FP8 has another bias."""
        return self.capability >= 89 or self.name == "gfx950"

    @property
    def has_block_scales(self) -> bool:
        """Whether Triton's dot_scaled is an instruction here. Elsewhere it is emulated."""
        return self.capability // 10 == 10 or self.name == "gfx950"

    @property
    def shared_bytes(self) -> int:
        """The shared memory that one block may have, or the least among unlisted GPUs."""
        kibibytes = {"sm_80": 163, "sm_90": 227, "sm_100": 227, "gfx950": 160}
        return kibibytes.get(self.name, 99 if self.capability else 64) << 10


@functools.cache
def gpu_target(device: torch.device) -> Target:
    gpu = torch.cuda.get_device_properties(device)
    name = gpu.gcnArchName.partition(":")[0] if torch.version.hip else f"sm_{gpu.major}{gpu.minor}"
    return Target(name, gpu.multi_processor_count)
