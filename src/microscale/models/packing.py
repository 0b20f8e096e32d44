"""Quantizes a model's weights by a plan, and swaps the packed modules in."""

import warnings
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from ..arguments import FLOAT_DTYPES, check_dtype
from ..ops.codec import quantize_with_amax
from ..tensor import QuantizedTensor
from ..torch_private import share_hooks
from ..transformers_private import set_tied_keys
from .experts import bias_names, expert_biases, is_experts, layout_of, moe_parameter, source_of
from .fusion import shared_amax
from .layers import Weight, in_packed_order, owner_of
from .mixins import copy_as, overriding, own_class, underlying
from .modules import (
    GroupedExperts,
    GroupedWeight,
    PackedEmbedding,
    PackedExperts,
    PackedGroupedLinear,
    PackedLinear,
    PackedWeight,
)
from .peft_support import dequantize_entries, guard_load_adapter
from .plan import Plan, describe_origin, for_method, make_plan
from .probes import find_gate, linear_groups
from .recipe import Recipe


def check_packable(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}, but must be a torch.nn.Module")
    if any(isinstance(module, PackedWeight) for module in model.modules()):
        raise ValueError("the model is packed already; load the original to apply another recipe")
    if any(hasattr(module, "peft_config") for module in model.modules()):
        raise ValueError("packing would freeze the model's adapters; pack first, then attach them")
    if isinstance(model, nn.Linear | nn.Embedding) or is_experts(model):
        raise ValueError("a lone layer cannot be replaced in place; wrap it in nn.Sequential")


def pack_model(model: nn.Module, recipe: Recipe, method: str) -> None:
    """Quantizes the model's weights in place, without calibration."""
    recipe = for_method(recipe, method)

    def floats(name: str) -> Tensor:
        return checked_for_packing(model, name, model.get_parameter(name).detach())

    def read(name: str, format: str) -> QuantizedTensor:
        return quantize_with_amax(floats(name), format, recipe.scale_rule, amax(name))

    plan = make_plan(model, recipe)
    amax = shared_amax(plan, floats)
    install_packed(model, recipe, plan, read, describe_origin(recipe, plan, method))


@torch.inference_mode(False)  # Inference tensors would break a later backward pass.
def install_packed(
    model: nn.Module,
    recipe: Recipe,
    plan: Plan,
    read: Callable[[str, str], QuantizedTensor],
    origin: dict[str, Any],
) -> None:
    """Replaces each weight of the plan with read(name, format)."""
    packer = Packer(model, recipe.activation_format)
    for weight, format in plan:
        name = weight.names[0]
        packer.add(weight, read(name, format).to(model.get_parameter(name).device))
    packer.install(origin)


def checked_for_packing(model: nn.Module, name: str, values: Tensor) -> Tensor:
    """Checks the values of the parameter `name`, and returns them in its packed module's layout."""
    check_dtype(name, values.dtype, FLOAT_DTYPES)
    if values.is_meta:
        raise ValueError(f"{name} is on the meta device; microscale.load packs while it loads")
    check_finite(name, values)
    return in_packed_order(model, name, values)


def check_finite(name: str, values: Tensor) -> None:
    if values.numel() and not torch.stack(values.aminmax()).isfinite().all():
        raise ValueError(f"{name} holds a NaN or an infinity; mend the model's weights")


def embedding_weight(model: Any) -> Tensor | PackedWeight:
    """Returns the input embedding's weight, whose `dtype` and `device` are used as the model's.

    transformers uses the first parameter, which a packed model may lack, or keep in float32.
    """
    return model.get_input_embeddings().weight


def origin_of(model: nn.Module) -> dict[str, Any]:
    return getattr(model, "_microscale_origin", {})


class Packer:
    """Collects packed weights one by one; the model changes only in `install`."""

    def __init__(self, model: nn.Module, activation_format: str | None) -> None:
        self.model, self.activation_format = model, activation_format
        self._packed: dict[str, dict[str, PackedWeight]] = {}  # by module, then by attribute

    def add(self, weight: Weight, tensor: QuantizedTensor) -> None:
        module, attribute = owner_of(self.model, weight.names[0])
        dtype = getattr(module, attribute).dtype
        if isinstance(module, nn.Linear) and type(module) is not nn.Linear:
            packed: PackedWeight = GroupedWeight(tensor, dtype, linear_groups(module))
        else:
            packed = PackedWeight(tensor, dtype)
        for owner, attribute in weight.owners:
            self._packed.setdefault(owner, {})[attribute] = packed

    def install(self, origin: dict[str, Any]) -> None:
        originals = {name: self.model.get_submodule(name) for name in self._packed}
        for name, original in originals.items():
            module = self._replacement(original, self._packed[name])
            share_hooks(module, original)
            if isinstance(module, PackedExperts):
                module.source = source_of(original)
            self.model.set_submodule(name, module.train(original.training))
            if is_experts(original) and (adapter := layout_of(original).block_adapter):
                block = owner_of(self.model, name)[0]
                block.__class__ = overriding(block, adapter)
        for module in self.model.modules() if originals else ():
            if hasattr(module, "all_tied_weights_keys"):
                _adapt_transformers_model(module)
        vars(self.model)["_microscale_origin"] = origin

    def _replacement(self, original: nn.Module, weights: dict[str, PackedWeight]) -> nn.Module:
        format = self.activation_format
        if type(original) is nn.Linear:
            return PackedLinear(original, weights["weight"], format)
        if type(original) is nn.Embedding:
            return PackedEmbedding(original, weights["weight"])
        if isinstance(original, nn.Embedding):
            return _copy_with(original, underlying(original, PackedEmbedding), weights)
        if isinstance(original, nn.Linear):
            kind = overriding(original, PackedGroupedLinear)
            return _copy_with(original, kind, weights | {"activation_format": format})

        layout, biases = layout_of(original), expert_biases(original)
        if len(weights) == len(layout.weights) and (gate := find_gate(original)):
            first, down = (weights[name] for name in layout.weights)
            return PackedExperts(first, down, *biases, gate, format)
        kind = overriding(original, *filter(None, [layout.adapter]), GroupedExperts)
        members = dict(zip(bias_names(original), biases, strict=True))
        members |= {n: moe_parameter(original, n) for n in layout.weights if n not in weights}
        return _copy_with(original, kind, weights | members | {"activation_format": format})


def _copy_with(original: nn.Module, kind: type[nn.Module], members: dict[str, Any]) -> nn.Module:
    """Returns a copy of the module in another class, with these attributes added or replaced."""
    module: nn.Module = copy_as(original, kind)
    for name, value in members.items():
        if hasattr(module, name):  # A parameter's name cannot be given to a submodule.
            delattr(module, name)
        setattr(module, name, value)
    return module


def _adapt_transformers_model(model: Any) -> None:
    packed = {
        name
        for name, module in model.named_modules(remove_duplicate=False)
        if isinstance(module, PackedWeight)
    }
    # Packed weights are tied by sharing a module, and tie_weights() would look for parameters.
    ties = model.all_tied_weights_keys.items()
    set_tied_keys(model, {target: source for target, source in ties if target not in packed})
    if packed:
        model.save_pretrained = _refuse_to_save
        guard_load_adapter()
        model.register_load_state_dict_pre_hook(_accept_packed_entries)


def _accept_packed_entries(model: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Dequantizes packed state dict entries, such as routers, that the model keeps in floats."""
    floats = {prefix + name for name, _ in model.named_parameters(remove_duplicate=False)}
    dequantize_entries(state, floats.__contains__)
    _pack_embedding_entries(model, state, prefix)


def _pack_embedding_entries(model: nn.Module, state: dict[str, Any], prefix: str) -> None:
    """Quantizes the tables of embedding subclasses, which older state dicts hold in floats."""
    layers = [m for m in model.modules() if isinstance(m, PackedEmbedding)]
    tables = {layer.weight for layer in layers if own_class(layer) is not type(layer)}
    rule = origin_of(model).get("recipe", {}).get("scale_rule")
    for name, held in model.named_modules(prefix=prefix.removesuffix("."), remove_duplicate=False):
        if isinstance(held, PackedWeight) and held in tables and name in state:
            format = held.tensor.format
            warnings.warn(f"the state dict's {name} is rounded to {format}", stacklevel=1)
            q = quantize_with_amax(state.pop(name), format, rule, None)
            state |= PackedWeight(q, held.dtype).state_dict(prefix=f"{name}.")


def _refuse_to_save(*arguments: Any, **options: Any) -> NoReturn:
    raise NotImplementedError(
        "transformers would load the saved folder with random weights in place of the packed ones; "
        "use microscale.save(model, folder)"
    )
