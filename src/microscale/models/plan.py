"""Applies a recipe to a model to make a plan: the weights to quantize, each with its format."""

import dataclasses
import warnings
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from ..formats import get_format
from .layers import Layers, Weight, find_layers
from .recipe import Recipe

Plan = list[tuple[Weight, str]]


def make_plan(model: nn.Module, recipe: Recipe) -> Plan:
    layers = find_layers(model)
    _check_experts(layers, recipe)

    weights = layers.weights
    formats: list[str | None] = [None if w.in_tower else getattr(recipe, w.kind) for w in weights]
    for pattern, format in recipe.overrides.items():
        matches = [i for i, weight in enumerate(layers.weights) if _matches(weight, pattern)]
        routers = [weight for weight in layers.routers if _matches(weight, pattern)]
        if not matches and routers and format is not None:
            raise ValueError(
                f"the override {pattern!r} matches no weight that can be packed: "
                f"{routers[0].names[0]} is a router's, and routers are never quantized"
            )
        if not matches and not routers:
            names = [weight.names[0] for weight in weights if not weight.in_tower]
            example = f", such as {names[-1]}" if names else ""
            raise ValueError(
                f"the override {pattern!r} matches no weight that can be packed{example}"
            )
        # A pattern such as "*.layers.0.*" is meant for the language model, not for a tower.
        language = [index for index in matches if not weights[index].in_tower]
        for index in language if language and format is not None else matches:
            formats[index] = format

    plan = [(weight, f) for weight, f in zip(layers.weights, formats, strict=True) if f is not None]
    if not plan:
        found = sorted({weight.kind for weight in weights if not weight.in_tower})
        example = ", ".join(f"{kind}='mxfp4'" for kind in found)
        remedy = f"Recipe({example}) would" if found else "it has no layer that can be packed"
        raise ValueError(f"the recipe matches nothing in this model; {remedy}")
    _check_pairs(layers, plan)

    if left := [entry for entry in layers.unsupported if getattr(recipe, entry[0]) is not None]:
        types = ", ".join(sorted({module_type for _, _, module_type in left}))
        warnings.warn(
            f"{len(left)} weights, such as {left[0][1]}, stay unquantized: "
            f"microscale has no packed form of {types}",
            stacklevel=3,
        )
    return plan


def for_method(recipe: Recipe, method: str) -> Recipe:
    """Returns the recipe for the weights that `method` does not calibrate."""
    return recipe if method == "nearest" else dataclasses.replace(recipe, scale_rule="search")


def describe_origin(recipe: Recipe, plan: Plan, method: str = "nearest") -> dict[str, Any]:
    """Returns the recipe, method and scale rules used, as JSON data to store in a checkpoint."""
    formats = sorted({get_format(format).name for _, format in plan})
    # The overrides' order matters, and JSON objects do not keep theirs.
    overrides = [list(pair) for pair in recipe.overrides.items()]
    return {
        "recipe": dataclasses.asdict(recipe) | {"overrides": overrides},
        "method": method,
        "scale_rules": {name: get_format(name).check_rule(recipe.scale_rule) for name in formats},
    }


def _matches(weight: Weight, pattern: str) -> bool:
    modules = [module for module, _ in weight.owners]
    return any(fnmatchcase(name, pattern) for name in weight.names + modules)


def _check_experts(layers: Layers, recipe: Recipe) -> None:
    if recipe.experts is None:
        return
    for kind, name, module_type in layers.unsupported:
        if kind == "experts":
            raise ValueError(
                f"{name} cannot be packed, because {module_type} does more than run its matmuls "
                "around its gate; use a Recipe with experts=None"
            )
    # A recipe with one format for experts and linear layers also applies to a dense model.
    covers_dense = recipe.linear and get_format(recipe.linear) == get_format(recipe.experts)
    has_experts = any(w.kind == "experts" and not w.in_tower for w in layers.weights)
    if not covers_dense and not has_experts:
        raise ValueError(
            f"the recipe puts experts in {recipe.experts}, but this model has no fused experts; "
            f"the recipe {recipe.experts!r} would put its linear layers in that format, and "
            f"'{recipe.experts}_dense' would also pack its embeddings"
        )


def _check_pairs(layers: Layers, plan: Plan) -> None:
    packed = {owner for weight, _ in plan if weight.kind == "experts" for owner in weight.owners}
    examples = dict(sorted(packed, reverse=True))  # One packed attribute of each module.
    for module, other in (owner for weight in layers.weights for owner in weight.owners):
        if module in examples and (module, other) not in packed:
            raise ValueError(
                f"the recipe packs {module}.{examples[module]} but not {other}; "
                "give both a format, or neither"
            )
