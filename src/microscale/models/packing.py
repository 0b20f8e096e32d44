"""Quantizes a model's weights by a plan, and swaps the packed modules in."""

from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor, nn

from ..arguments import FLOAT_DTYPES, check_dtype
from ..ops.codec import quantize
from .layers import Weight, find_gate, gate_first, is_experts
from .modules import PackedEmbedding, PackedExperts, PackedLinear, PackedWeight
from .plan import Plan, make_plan
from .recipe import Recipe, RecipeLike, to_recipe

Model = TypeVar("Model", bound=nn.Module)

_HOOKS = [key for key in vars(nn.Module()) if "hook" in key and "state_dict" not in key]


def quantize_model(
    model: Model, recipe: RecipeLike, *, activation_format: str | None = None
) -> Model:
    """Packs a model's weights in place, and returns the model. An error leaves it as it was.

    Args:
        model: A transformers model, or any module with linear layers inside it.
        recipe: A Recipe, a TOML file of one, or a name such as "mxfp4_moe".
        activation_format: Replaces the recipe's own.
    """
    recipe = to_recipe(recipe, activation_format)
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}, but must be a torch.nn.Module")
    if any(isinstance(module, PackedWeight) for module in model.modules()):
        raise ValueError("the model is packed already; load the original to apply another recipe")
    if any(hasattr(module, "peft_config") for module in model.modules()):
        raise ValueError("packing would freeze the model's adapters; pack first, then attach them")
    packer = Packer(model, recipe)
    for weight, format in packer.plan:
        packer.pack(weight, format, model.get_parameter(weight.names[0]))
    packer.install()
    return model


class Packer:
    """Collects packed weights one by one; the model changes only in `install`."""

    def __init__(self, model: nn.Module, recipe: Recipe) -> None:
        if isinstance(model, nn.Linear | nn.Embedding) or is_experts(model):
            raise ValueError("a lone layer cannot be replaced in place; wrap it in nn.Sequential")
        self.model, self.recipe = model, recipe
        self.plan: Plan = make_plan(model, recipe)
        self._packed: dict[str, dict[str, PackedWeight]] = {}  # by module, then by attribute

    @torch.inference_mode(False)  # or no gradient could pass through these weights later
    @torch.no_grad()
    def pack(self, weight: Weight, format: str, values: Tensor) -> None:
        name, (owner, attribute) = weight.names[0], weight.owners[0]
        check_dtype(name, values.dtype, FLOAT_DTYPES)
        if values.is_meta:
            raise ValueError(f"{name} is on the meta device; microscale.load packs while it loads")
        if values.numel() and not torch.stack(values.aminmax()).isfinite().all():
            raise ValueError(f"{name} holds a NaN or an infinity; mend the model's weights")

        if weight.kind == "experts":
            experts = self.model.get_submodule(owner)
            values = values.transpose(1, 2) if experts.is_transposed else values
            values = gate_first(values, experts, axis=1) if attribute == "gate_up_proj" else values
        tensor = quantize(values, format, self.recipe.scale_rule)
        packed = PackedWeight(tensor, self.model.get_parameter(name).dtype)
        for owner, attribute in weight.owners:
            self._packed.setdefault(owner, {})[attribute] = packed

    def install(self) -> None:
        originals = {name: self.model.get_submodule(name) for name in self._packed}
        for name, original in originals.items():
            module = self._replacement(original, self._packed[name])
            # The tables are shared, so that a hook's handle can still remove it.
            vars(module).update(
                {key: table for key, table in vars(original).items() if key in _HOOKS}
            )
            self.model.set_submodule(name, module.train(original.training))
        for module in self.model.modules():
            if hasattr(module, "all_tied_weights_keys"):
                _adapt_transformers_model(module)

    def _replacement(self, original: nn.Module, weights: dict[str, PackedWeight]) -> nn.Module:
        rounding = self.recipe.activation_format
        if isinstance(original, nn.Linear):
            return PackedLinear(original, weights["weight"], rounding)
        if isinstance(original, nn.Embedding):
            return PackedEmbedding(original, weights["weight"])

        gate = find_gate(original)
        assert gate is not None
        gate_up_bias, down_bias = (
            getattr(original, f"{name}_proj_bias", None) for name in ("gate_up", "down")
        )
        if gate_up_bias is not None:
            reordered = gate_first(gate_up_bias.detach(), original, axis=1)
            gate_up_bias = nn.Parameter(reordered, gate_up_bias.requires_grad)
        gate_up, down = weights["gate_up_proj"], weights["down_proj"]
        return PackedExperts(gate_up, down, gate_up_bias, down_bias, gate, rounding)


def _adapt_transformers_model(model: Any) -> None:
    packed = {
        name
        for name, module in model.named_modules(remove_duplicate=False)
        if isinstance(module, PackedWeight)
    }
    # Packed weights are tied by sharing a module, and tie_weights() would look for parameters.
    model.all_tied_weights_keys = model._tied_weights_keys = {
        target: source
        for target, source in model.all_tied_weights_keys.items()
        if target not in packed
    }
    if packed:
        model.save_pretrained = _refuse_to_save


def _refuse_to_save(*arguments: Any, **options: Any) -> NoReturn:
    raise NotImplementedError(
        "transformers would load the saved folder with random weights in place of the packed ones; "
        "keep the original model and its recipe"
    )
