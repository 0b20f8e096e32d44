"""Finds the target GPU, and launches kernels. Tests replace `launch` to watch or compile them."""

import contextlib
from typing import Any

import numpy as np
import torch
import triton

from ..gpus import GpuTarget, gpu_target

# With TRITON_INTERPRET=1, kernels run in NumPy on CPU tensors.
INTERPRETED: bool = triton.knobs.runtime.interpret
# The interpreter uses the main loops and tiles that this GPU would get.
interpreted_target = GpuTarget("sm_90")


def target_of(device: torch.device) -> GpuTarget:
    return gpu_target(device) if device.type == "cuda" else interpreted_target


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
    """Runs `kernel` on the device of its first argument, which must be a tensor."""
    if 0 in grid:
        return
    # NumPy would warn about the NaNs and infinities that kernels handle on purpose.
    scope: contextlib.AbstractContextManager[object]
    scope = np.errstate(all="ignore") if INTERPRETED else torch.cuda.device(arguments[0].device)
    with scope:
        kernel[grid](*arguments, **options)
