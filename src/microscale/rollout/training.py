"""Trainer-side helpers: straight-through quantization, and dithering of bfloat16 checkpoints."""

import contextlib
import functools
import warnings
import zlib
from typing import Any

import torch
from torch import Tensor, nn

from ..models.experts import layout_of
from ..models.fusion import scale_groups
from ..models.layers import from_moe_order, owner_of, to_moe_order
from ..models.modules import PackedWeight
from ..models.plan import make_plan
from ..models.recipe import RecipeLike, to_recipe
from ..ops.codec import amax_of, dequantize, quantize_with_amax
from ..torch_private import forward_hooks, registered_parameter

_HALF_ULP = 1 << 15  # Half a bfloat16 ULP, counted in float32 ULPs.
_SAMPLE = 4096
_NOISE_PERIOD = 65_537  # A prime, so that the rows of a matrix do not repeat one another's noise.


def straight_through(model: nn.Module, recipe: RecipeLike) -> contextlib.ExitStack:
    """Makes the model compute with its weights fake-quantized by `recipe`.

    Gradients pass through the rounding unchanged. Parameters keep their names and their full
    precision, and activations are not rounded. To stop, close the returned context manager, or use
    it in a `with` block.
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
            # A fused loss reads the LM head's weight without calling it, so hook the model too.
            callers = ["", name] if weight.kind == "embeddings" else [name]
            if weight.kind == "experts" and layout_of(model.get_submodule(name)).block_adapter:
                callers = [name.rpartition(".")[0]]  # DBRX's block slices the weights itself.
            for caller in callers:
                path = name.removeprefix(caller).removeprefix(".")
                hook = _Rounding(path, attribute, format, checked.scale_rule, group)
                module = model.get_submodule(caller)
                stack.enter_context(module.register_forward_pre_hook(hook))
                stack.enter_context(module.register_forward_hook(hook.undo, always_call=True))
    return stack


class _Rounding:
    """A forward hook that shadows a parameter with its fake-quantized value during one call."""

    def __init__(
        self, path: str, attribute: str, format: str, rule: str | None, group: list[nn.Module]
    ) -> None:
        self._path, self._attribute, self._format, self._rule = path, attribute, format, rule
        self._group = group  # The linear layers that share this weight's NVFP4 global scale.

    def __call__(self, caller: nn.Module, arguments: Any) -> None:
        owner = caller.get_submodule(self._path)
        parameter = registered_parameter(owner, self._attribute)
        vars(owner)[self._attribute] = _StraightThrough.apply(parameter, self, owner)

    def undo(self, caller: nn.Module, arguments: Any, output: Any) -> None:
        vars(caller.get_submodule(self._path)).pop(self._attribute, None)

    def rounded(self, values: Tensor, owner: nn.Module) -> Tensor:
        amax = amax_of(_weight_of(layer, values) for layer in self._group) if self._group else None
        arranged = to_moe_order(values, owner, self._attribute)
        q = quantize_with_amax(arranged, self._format, self._rule, amax)
        return from_moe_order(dequantize(q, values.dtype), owner, self._attribute).contiguous()


def _weight_of(layer: nn.Module, like: Tensor) -> Tensor:
    """Returns a sibling layer's full weight, which FSDP2 may not have gathered or cast yet."""
    weight = registered_parameter(layer, "weight")
    return weight.full_tensor().to(like.dtype) if hasattr(weight, "to_local") else weight


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, values: Tensor, hook: _Rounding, owner: nn.Module) -> Tensor:
        return hook.rounded(values, owner)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient, None, None


@torch.no_grad()
def dither(model: nn.Module) -> None:
    """Adds noise below half a bfloat16 ULP to float32 matrices that hold bfloat16 values.

    One bfloat16 value in 16 lies exactly halfway between two E4M3 values. The smallest update then
    moves its quantized value by a full step, so the sampler overshoots. The noise breaks such ties.

    Call this once, before training. Casting back to bfloat16 restores the model exactly. The noise
    is the same in every process, and other parameters are left alone.
    """
    for index, parameter in enumerate(model.parameters()):
        values = parameter.to_local() if hasattr(parameter, "to_local") else parameter
        if values.dtype != torch.float32 or values.ndim < 2 or values.is_meta:
            continue
        bits = values.detach().view(torch.int32)
        if not (bits & 0xFFFF).any():
            generator = torch.Generator(values.device).manual_seed(index)
            noise = torch.empty_like(bits).random_(1 - _HALF_ULP, _HALF_ULP, generator=generator)
            bits += noise * ((values != 0) & values.isfinite())


def dithered(values: Tensor, name: str) -> Tensor:
    """Returns a float32 weight plus noise like `dither`'s, for a sampler that cannot call that.

    The noise depends only on the name and the position. So in every update and every process,
    the sampler gets the weights that a dithered trainer would hold.
    """
    if values.dtype != torch.float32:
        return values
    noise = _noise(values.device).roll(zlib.crc32(name.encode()) % _NOISE_PERIOD)
    bits = noise.repeat(-(-values.numel() // _NOISE_PERIOD))[: values.numel()].view(values.shape)
    # Noise on the bits of a zero, a subnormal or an infinity could make a NaN.
    bits *= (values.abs() >= torch.finfo(torch.float32).tiny) & values.isfinite()
    return bits.add_(values.view(torch.int32)).view(torch.float32)


@functools.cache
def _noise(device: torch.device) -> Tensor:
    noise = torch.empty(_NOISE_PERIOD, dtype=torch.int32, device="cpu")
    generator = torch.Generator("cpu").manual_seed(0)
    return noise.random_(1 - _HALF_ULP, _HALF_ULP, generator=generator).to(device)


def warn_of_ties(name: str, values: Tensor) -> None:
    if values.numel() < _SAMPLE:
        return
    matrix = values[(0,) * (values.ndim - 2)]
    sample = matrix[: _SAMPLE // matrix.shape[1] + 1].flatten()
    # A float32's low 16 bits, read as a signed number, are its distance to the nearest bfloat16.
    distances = sample[sample != 0].view(torch.int32).short().float().abs()
    if distances.mean() < _HALF_ULP / 4:  # Dithered values average twice this distance.
        warnings.warn(
            f"{name} is float32, but its values are those of a bfloat16 checkpoint, so rounding "
            "will exaggerate small updates; call rollout.dither(policy) before training, or send "
            "bfloat16",
            stacklevel=1,
        )
