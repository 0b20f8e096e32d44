"""Finds a model's linear layers, embeddings, experts and routers, by module type and shape."""

import functools
import itertools
from dataclasses import dataclass, field

from torch import Tensor, nn

from .experts import (
    expert_biases,
    expert_weights,
    from_moe_order,
    is_experts,
    moe_shape,
    output_norm,
    own_gate,
    to_moe_order,
)
from .probes import find_gate, is_grouped_linear, linear_groups, only_looks_up, runs_as_grouped
from .towers import in_tower, output_head, tower_names

__all__ = [
    "Layers",
    "Weight",
    "expert_biases",
    "expert_weights",
    "find_gate",
    "find_layers",
    "from_moe_order",
    "in_packed_order",
    "is_experts",
    "linear_groups",
    "output_norm",
    "own_gate",
    "owner_of",
    "packed_shape",
    "to_moe_order",
]


@dataclass
class Weight:
    """One parameter. Tied layers give it several owners, each as (module name, attribute)."""

    kind: str  # one of recipe.KINDS
    owners: list[tuple[str, str]]
    in_tower: bool = False  # A tower's weights are packed only if an override names them.

    @property
    def names(self) -> list[str]:
        return [f"{module}.{attribute}" for module, attribute in self.owners]


@dataclass
class Layers:
    weights: list[Weight] = field(default_factory=list)
    # Recipes never quantize a router, but a checkpoint may hold one packed.
    routers: list[Weight] = field(default_factory=list)
    # Matrices that we have no packed module for, as (kind, name, module type).
    unsupported: list[tuple[str, str, str]] = field(default_factory=list)


def owner_of(model: nn.Module, name: str) -> tuple[nn.Module, str]:
    """Returns the module that holds the parameter `name`, and its attribute name there."""
    module, _, attribute = name.rpartition(".")
    return model.get_submodule(module), attribute


def in_packed_order(model: nn.Module, name: str, values: Tensor) -> Tensor:
    """Rearranges values shaped like the parameter `name` into its packed module's layout."""
    return to_moe_order(values, *owner_of(model, name))


def packed_shape(model: nn.Module, name: str) -> tuple[int, ...]:
    """The shape that the parameter `name` has once it is packed."""
    return moe_shape(*owner_of(model, name))


def find_layers(model: nn.Module) -> Layers:
    head, layers = output_head(model), Layers()
    routers, towers = _find_routers(model), tower_names(model)
    extras = _extra_parameters(model, layers)
    by_parameter: dict[int, list[tuple[str, str, nn.Module]]] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        for attribute, parameter in module.named_parameters(recurse=False):
            if parameter.ndim >= 2 and id(parameter) not in extras:
                by_parameter.setdefault(id(parameter), []).append((name, attribute, module))

    can_pack = functools.cache(functools.partial(_can_pack, model))
    for owners in by_parameter.values():
        modules = [module for _, _, module in owners]
        name, attribute, first = owners[0]
        if any(module is head or isinstance(module, nn.Embedding) for module in modules):
            kind = "embeddings"
        else:
            kind = "experts" if is_experts(first) else "linear"
        is_router = not routers.isdisjoint(modules)
        is_tower = all(in_tower(f"{owner[0]}.{owner[1]}", towers) for owner in owners)
        odd = [m for n, a, m in owners if not can_pack(n) or (a != "weight" and kind != "experts")]
        if not odd:
            found = layers.routers if is_router else layers.weights
            found.append(Weight(kind, [owner[:2] for owner in owners], is_tower))
        elif not is_router and not is_tower:
            layers.unsupported.append((kind, f"{name}.{attribute}", type(odd[0]).__name__))
    return layers


def _extra_parameters(model: nn.Module, layers: Layers) -> set[int]:
    """Returns the ids of experts' parameters other than their stacks, which stay in floats.

    Those that are matrices, and not just a bias or a norm's weight for each expert, are added to
    `layers.unsupported`.
    """
    extras: set[int] = set()
    for prefix, experts in model.named_modules():
        own = dict(experts.named_parameters()) if is_experts(experts) else {}
        if not own or not own.keys() >= {*expert_weights(experts)}:
            continue
        stacks = [own.pop(name) for name in expert_weights(experts)]
        extras.update(map(id, own.values()))
        for name, values in own.items():
            if values.ndim > 2 or (values.ndim == 2 and len(values) != len(stacks[0])):
                layers.unsupported.append(("linear", f"{prefix}.{name}", type(experts).__name__))
    return extras


def _can_pack(model: nn.Module, name: str) -> bool:
    """Whether a packed module computes the same. A subclass may not, so it is probed."""
    module = model.get_submodule(name)
    if isinstance(module, nn.Embedding):
        return module.max_norm is None and (type(module) is nn.Embedding or only_looks_up(module))
    if is_experts(module):
        return runs_as_grouped(module, owner_of(model, name)[0])
    return type(module) is nn.Linear or is_grouped_linear(module)


def _find_routers(model: nn.Module) -> set[nn.Module]:
    """Finds the routers: siblings of an experts module that output one score per expert."""
    routers: set[nn.Module] = set()
    for parent in model.modules():
        counts = {count for child in parent.children() for count in _expert_counts(child)}
        if not counts:
            continue
        widths = {child: _score_count(child) for child in parent.children()}
        for experts in filter(is_experts, parent.children()):
            # A router may also score zero-computation experts, which have no weights. So the
            # narrowest sibling with at least one output per expert is taken as the router.
            least = min(_expert_counts(experts), default=1)
            counts |= {1, min((width for width in widths.values() if width >= least), default=1)}
        for child, width in widths.items():
            if width in counts:  # a module with one output is a shared expert's gate
                routers.update(child.modules())
    return routers


def _score_count(module: nn.Module) -> int:
    """Returns the output width of a module that could be a router (a matrix or an MLP), or -1."""
    shapes = [p.shape for p in module.parameters() if p.ndim >= 2]
    if not shapes or any(len(shape) != 2 for shape in shapes):
        return -1
    is_chain = all(before[0] == after[1] for before, after in itertools.pairwise(shapes))
    # An MLP that returns to its input's width is a shared expert.
    is_residual = len(shapes) > 1 and shapes[-1][0] == shapes[0][1]
    return shapes[-1][0] if is_chain and not is_residual else -1


def _expert_counts(module: nn.Module) -> set[int]:
    """Returns the possible numbers of experts in this module, judging by its shapes."""
    if isinstance(module, nn.ModuleList | nn.ModuleDict):
        return {len(module)}
    if isinstance(module, nn.Conv1d):
        return set()
    if counts := {len(p) for p in module.parameters(recurse=False) if p.ndim == 3}:
        return counts
    # DBRX concatenates its experts into 2-D matrices, whose shape does not show their number.
    count, shapes = getattr(module, "num_experts", None), [p.shape for p in module.parameters()]
    is_joined = len(shapes) > 1 and len(set(shapes)) == 1 and len(shapes[0]) == 2
    return {count} if is_joined and isinstance(count, int) else set()
