"""Finds the target GPU, and launches kernels. Tests replace `launch` to watch or compile them."""

import contextlib
import dataclasses
import functools
import re
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
import triton

from ...numerics.gates import GateFormula
from ..gpus import GpuTarget, gpu_target

# With TRITON_INTERPRET=1, kernels run in NumPy on CPU tensors.
INTERPRETED: bool = triton.knobs.runtime.interpret
# The interpreter uses the main loops and tiles that this GPU would get.
interpreted_target = GpuTarget("sm_90")
# The interpreter has no inline assembly, unless a test gives it an emulator.
runs_ptx = not INTERPRETED
_vetted: set[str] = set()


def target_of(device: torch.device) -> GpuTarget:
    return gpu_target(device) if device.type == "cuda" else interpreted_target


def early_launch(device: torch.device) -> dict[str, bool]:
    """Returns the options for programmatic dependent launch, which saves an H100 about 0.3 µs.

    The kernel may then start before the one ahead of it has ended. If EARLY, it must therefore call
    `gdc_wait` before it touches memory.
    """
    if INTERPRETED or target_of(device).capability != 90:
        return {"EARLY": False}
    return {"EARLY": True, "launch_pdl": True}


class _Constant(str):
    """A record as a compile-time constant: its repr, with the record's attributes.

    While `jit_post_compile_hook` is set, as it is in vLLM, Triton writes every constant as JSON.
    The attributes of `str` itself, such as `format` and `count`, hide fields of the same name.
    """

    record: Any

    def __getattr__(self, name: str) -> Any:
        if name == "record" or name.startswith("_"):
            raise AttributeError(name)
        value = getattr(self.record, name)
        return _constant(value) if _is_record(value) else value


def _is_record(value: object) -> bool:
    return dataclasses.is_dataclass(value) or isinstance(value, GateFormula)


@functools.cache
def _constant(record: Any) -> _Constant:
    constant = _Constant(repr(record))
    constant.record = record
    return constant


def launch_options(options: dict[str, Any]) -> dict[str, Any]:
    """Wraps each frozen dataclass or `GateFormula` among a launch's options for Triton.

    Multiply-adds are fused unless the caller says otherwise. Triton warns if that is left unsaid.
    """
    options = {"enable_fp_fusion": True} | options
    return {name: _constant(v) if _is_record(v) else v for name, v in options.items()}


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
    """Runs `kernel` on the device of its first argument, which must be a tensor."""
    if 0 in grid:
        return
    # NumPy would warn about the NaNs and infinities that kernels handle on purpose.
    scope: contextlib.AbstractContextManager[object]
    scope = np.errstate(all="ignore") if INTERPRETED else torch.cuda.device(arguments[0].device)
    with scope:
        compiled = kernel[grid](*arguments, **launch_options(options))
    if not INTERPRETED:
        refuse_miscompiled(compiled)


def refuse_miscompiled(compiled: Any) -> None:
    """Catches a fault of ptxas 12.8 and 12.9, which gives wrong numbers without any error.

    LLVM may pair two narrow integer sums. If only one is then used, ptxas adds 0 in place of a
    constant. Kernels are specialized to a user's shapes, so tests alone cannot rule that out.
    """
    if compiled.hash in _vetted:
        return
    if "add.s16x2" in compiled.asm.get("ptx", ""):
        with tempfile.NamedTemporaryFile() as cubin:
            Path(cubin.name).write_bytes(compiled.asm["cubin"])
            command = [triton.knobs.nvidia.cuobjdump.path, "-sass", cubin.name]
            sass = subprocess.run(command, check=True, capture_output=True, text=True).stdout
        if re.search(r"VIADD\.16x2 \S+ \S+ 0x0\b", sass):
            raise RuntimeError(
                f"ptxas has miscompiled {compiled.name}; please report this, and meanwhile make "
                "the call under microscale.use_backend('reference')"
            )
    _vetted.add(compiled.hash)
