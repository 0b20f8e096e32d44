"""What kernels run on, and the one place that launches them."""

import contextlib
import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import triton

# With TRITON_INTERPRET=1, kernels run in NumPy on CPU tensors.
INTERPRETED: bool = triton.knobs.runtime.interpret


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


# Whose choices of path and tile the interpreter follows.
interpreted_target = Target("sm_90")


@functools.cache
def _gpu_target(device: torch.device) -> Target:
    gpu = torch.cuda.get_device_properties(device)
    name = gpu.gcnArchName.partition(":")[0] if torch.version.hip else f"sm_{gpu.major}{gpu.minor}"
    return Target(name, gpu.multi_processor_count)


def target_of(device: torch.device) -> Target:
    return _gpu_target(device) if device.type == "cuda" else interpreted_target


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
    """The first argument is a tensor on the device to run on."""
    if 0 in grid:
        return
    # NumPy would warn about the NaNs and infinities that kernels handle on purpose.
    scope: contextlib.AbstractContextManager[object]
    scope = np.errstate(all="ignore") if INTERPRETED else torch.cuda.device(arguments[0].device)
    with scope:
        kernel[grid](*arguments, **options)
