"""Training through the sampler's quantizer, so that both compute with the same weights."""

import contextlib
from typing import Any

import torch
from torch import Tensor, nn

from ..models.fusion import scale_groups
from ..models.layers import from_moe_order, owner_of, to_moe_order
from ..models.modules import PackedWeight
from ..models.plan import make_plan
from ..models.recipe import RecipeLike, to_recipe
from ..ops.codec import amax_of, dequantize, quantize_with_amax
from ..torch_private import forward_hooks, registered_parameter


def straight_through(model: nn.Module, recipe: RecipeLike) -> contextlib.ExitStack:
    """Makes the model compute with its weights as `recipe` rounds them.

    Gradients pass through the rounding unchanged. Parameters keep their names and their full
    precision, and activations are not rounded. This lasts until the result is closed, as at the
    end of a `with` block.
    """
    modules = list(model.modules())
    if any(hasattr(module, "peft_config") for module in modules):
        raise ValueError(
            "the sampler rounds a weight after its adapter is merged, which the trainer never "
            "computes; train all weights, or do without straight-through"
        )
    hooks = [hook for module in modules for hook in forward_hooks(module)]
    if any(isinstance(m, PackedWeight) for m in modules) or _Rounding in map(type, hooks):
        raise ValueError("the model's weights are rounded already")

    checked, stack = to_recipe(recipe), contextlib.ExitStack()
    plan = make_plan(model, checked)
    groups = scale_groups(plan)
    for weight, format in plan:
        group = [owner_of(model, name)[0] for name in sorted(groups.get(weight.names[0], ()))]
        for name, attribute in weight.owners:
            # Fused losses read the head's weight without calling the head.
            callers = ["", name] if weight.kind == "embeddings" else [name]
            for caller in callers:
                path = name.removeprefix(caller)
                hook = _Rounding(path, attribute, format, checked.scale_rule, group)
                module = model.get_submodule(caller)
                stack.enter_context(module.register_forward_pre_hook(hook))
                stack.enter_context(module.register_forward_hook(hook.undo, always_call=True))
    return stack


class _Rounding:
    """For the length of a call, an attribute hides the parameter of the same name."""

    def __init__(
        self, path: str, attribute: str, format: str, rule: str | None, group: list[nn.Module]
    ) -> None:
        self._path, self._attribute, self._format, self._rule = path, attribute, format, rule
        self._group = group  # the linear layers that share this one's global scale

    def __call__(self, caller: nn.Module, arguments: Any) -> None:
        owner = caller.get_submodule(self._path)
        parameter = owner._parameters[self._attribute]
        vars(owner)[self._attribute] = _StraightThrough.apply(parameter, self, owner)

    def undo(self, caller: nn.Module, arguments: Any, output: Any) -> None:
        vars(caller.get_submodule(self._path)).pop(self._attribute, None)

    def rounded(self, values: Tensor, owner: nn.Module) -> Tensor:
        amax = amax_of(_weight_of(layer, values) for layer in self._group) if self._group else None
        arranged = to_moe_order(values, owner, self._attribute)
        q = quantize_with_amax(arranged, self._format, self._rule, amax)
        return from_moe_order(dequantize(q, values.dtype), owner, self._attribute).contiguous()


def _weight_of(layer: nn.Module, like: Tensor) -> Tensor:
    """Where FSDP2 shards each layer apart, the others are not gathered or cast during this call."""
    weight = registered_parameter(layer, "weight")
    whole: Tensor = weight.full_tensor().to(like.dtype) if hasattr(weight, "to_local") else weight
    return whole


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, values: Tensor, rounding: _Rounding, owner: nn.Module) -> Tensor:
        return rounding.rounded(values, owner)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient, None, None
