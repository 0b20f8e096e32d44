"""What kernels run on, and the one place that launches them."""

import contextlib
from typing import Any

import numpy as np
import torch
import triton

from ..gpus import Target, gpu_target

# With TRITON_INTERPRET=1, kernels run in NumPy on CPU tensors.
INTERPRETED: bool = triton.knobs.runtime.interpret


# Whose choices of path and tile the interpreter follows.
interpreted_target = Target("sm_90")


def target_of(device: torch.device) -> Target:
    return gpu_target(device) if device.type == "cuda" else interpreted_target


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
    """The first argument is a tensor on the device to run on."""
    if 0 in grid:
        return
    # NumPy would warn about the NaNs and infinities that kernels handle on purpose.
    scope: contextlib.AbstractContextManager[object]
    scope = np.errstate(all="ignore") if INTERPRETED else torch.cuda.device(arguments[0].device)
    with scope:
        kernel[grid](*arguments, **options)
