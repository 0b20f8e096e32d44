"""Experts that stay in host memory, on the CPU's kernels, while the rest runs on a GPU."""

import functools
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from ..ops.custom_ops import needs_gradient
from .experts import layout_of
from .mixins import overriding
from .modules import GroupedExperts, PackedExperts
from .transfers import round_trip


class HostExperts(PackedExperts):
    """Takes its inputs from their device in one message, and returns the weighted sum in one.

    Moving the model leaves the module on the host, with its biases and its other parameters.
    """

    def run(
        self, x: Any, ids: Tensor, weights: Tensor, out_dtype: torch.dtype | None = None
    ) -> Tensor:
        run = functools.partial(super().run, out_dtype=out_dtype)
        if x.is_cpu:
            return run(x, ids, weights)
        if not (torch.compiler.is_compiling() or needs_gradient(x, weights, *self.parameters())):
            return round_trip(run, x, ids, weights)
        # Autograd keeps the inputs, so they cannot lie in a buffer that is reused. float32 holds
        # every narrower float, and ids up to 2^24.
        message = torch.cat([x.float(), ids.float(), weights.float()], 1).cpu()
        rows, choices, factors = message.split([x.shape[1], ids.shape[1], weights.shape[1]], 1)
        return run(rows.to(x.dtype), choices.long(), factors.to(weights.dtype)).to(x.device)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def on_host(tensor: Tensor) -> Tensor:
            probe = fn(tensor.new_empty(0))
            return fn(tensor) if probe.is_cpu or probe.is_meta else tensor.to(probe.dtype)

        return super()._apply(on_host, recurse)


def keep_on_host(module: Any) -> None:
    """Makes packed experts, whose weights are on the host already, stay there."""
    if isinstance(module, HostExperts):
        return
    if isinstance(module, GroupedExperts):
        adapters = filter(None, [layout_of(module).adapter])
        module.__class__ = overriding(module, *adapters, HostExperts, GroupedExperts)
    else:
        module.__class__ = HostExperts
    module.cpu()  # Buffers that no checkpoint stores were computed on the model's device.


def host_experts(model: nn.Module) -> list[HostExperts]:
    return [module for module in model.modules() if isinstance(module, HostExperts)]
