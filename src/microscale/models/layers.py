"""Finds a model's linear layers, embeddings, experts and routers, by module type and shape."""

import itertools
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from ..numerics.gates import Gate, apply_gate
from ..transformers_private import experts_activation
from .towers import in_tower, output_head, tower_names

EXPERT_WEIGHTS = ("gate_up_proj", "down_proj")
_EXPERT_BIASES = ("gate_up_proj_bias", "down_proj_bias")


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


def is_experts(module: nn.Module) -> bool:
    """Whether transformers runs this module through its interface for fused experts."""
    return hasattr(module, "is_concatenated") and hasattr(module, "is_transposed")


def to_moe_order(values: Tensor, experts: nn.Module, attribute: str) -> Tensor:
    """Rearranges an experts module's weight or bias for `moe`: untransposed, with gate rows first.

    The values of any other module are returned unchanged.
    """
    if not is_experts(experts):
        return values
    values = values.mT if experts.is_transposed and attribute in EXPERT_WEIGHTS else values
    if experts.is_concatenated or not attribute.startswith("gate_up"):
        return values
    return values.unflatten(1, (-1, 2)).transpose(1, 2).flatten(1, 2)


def from_moe_order(values: Tensor, experts: nn.Module, attribute: str) -> Tensor:
    """Undoes `to_moe_order`."""
    if not is_experts(experts):
        return values
    if not experts.is_concatenated and attribute.startswith("gate_up"):
        values = values.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)
    return values.mT if experts.is_transposed and attribute in EXPERT_WEIGHTS else values


def expert_biases(experts: nn.Module) -> tuple[nn.Parameter | None, nn.Parameter | None]:
    """Returns the gate_up and down biases in `moe`'s layout."""
    gate_up, down = (getattr(experts, name, None) for name in _EXPERT_BIASES)
    if gate_up is not None:
        values = to_moe_order(gate_up.detach(), experts, _EXPERT_BIASES[0])
        gate_up = nn.Parameter(values, gate_up.requires_grad)
    return gate_up, down


def owner_of(model: nn.Module, name: str) -> tuple[nn.Module, str]:
    """Returns the module that holds the parameter `name`, and its attribute name there."""
    module, _, attribute = name.rpartition(".")
    return model.get_submodule(module), attribute


def in_packed_order(model: nn.Module, name: str, values: Tensor) -> Tensor:
    """Rearranges values shaped like the parameter `name` into its packed module's layout."""
    return to_moe_order(values, *owner_of(model, name))


def packed_shape(model: nn.Module, name: str) -> tuple[int, ...]:
    """The shape that the parameter `name` has once it is packed."""
    module, attribute = owner_of(model, name)
    values = getattr(module, attribute)
    is_transposed = is_experts(module) and module.is_transposed and attribute in EXPERT_WEIGHTS
    return tuple((values.mT if is_transposed else values).shape)


def find_gate(experts: nn.Module) -> Gate | None:
    """Returns the gated activation that these experts compute, or None if `moe` cannot run them.

    The module's own function is probed with sample values, since its name could mislead.
    """
    names = {name for name, _ in experts.named_parameters()}
    if names not in ({*EXPERT_WEIGHTS}, {*EXPERT_WEIGHTS, *_EXPERT_BIASES}):
        return None
    if getattr(experts, "has_post_expert_norm", False):
        return None
    steps = torch.logspace(-2, 4, 40, dtype=torch.float32, device="cpu")
    values = torch.cat([-steps, steps])
    width = experts.get_parameter("gate_up_proj").shape[2 if experts.is_transposed else 1]
    pairs = torch.cartesian_prod(values, values)
    rows = -(-2 * len(pairs) // width)
    pairs = pairs[torch.arange(rows * width // 2, device="cpu") % len(pairs)].view(rows, -1, 2)
    ours = pairs.transpose(1, 2).flatten(1)
    theirs = experts_activation(experts, ours if experts.is_concatenated else pairs.flatten(1))

    candidates = [Gate("silu"), Gate("gelu")]
    alpha, limit = getattr(experts, "alpha", None), getattr(experts, "limit", None)
    if isinstance(alpha, int | float) and isinstance(limit, int | float):
        candidates.append(Gate("clamped_swiglu", float(alpha), float(limit)))
    # PyTorch's GELU is off by up to 4e-7 in its tail, and `up` multiplies that.
    allowed = 1e-5 * theirs.abs() + 2e-6 * (1 + pairs[..., 1].abs())
    for gate in candidates:
        if ((apply_gate(ours, gate) - theirs).abs() <= allowed).all():
            return gate
    return None


def find_layers(model: nn.Module) -> Layers:
    head = output_head(model)
    routers, towers = _find_routers(model), tower_names(model)
    by_parameter: dict[int, list[tuple[str, str, nn.Module]]] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        for attribute, parameter in module.named_parameters(recurse=False):
            is_bias = is_experts(module) and attribute in _EXPERT_BIASES
            if parameter.ndim >= 2 and not is_bias:
                by_parameter.setdefault(id(parameter), []).append((name, attribute, module))

    layers = Layers()
    for owners in by_parameter.values():
        modules = [module for _, _, module in owners]
        name, attribute, first = owners[0]
        if any(module is head or isinstance(module, nn.Embedding) for module in modules):
            kind = "embeddings"
        else:
            kind = "experts" if is_experts(first) else "linear"
        is_router = not routers.isdisjoint(modules)
        is_tower = all(in_tower(f"{owner[0]}.{owner[1]}", towers) for owner in owners)
        if not (odd := [module for module in modules if not _can_pack(module)]):
            found = layers.routers if is_router else layers.weights
            found.append(Weight(kind, [owner[:2] for owner in owners], is_tower))
        elif not is_router and not is_tower:
            layers.unsupported.append((kind, f"{name}.{attribute}", type(odd[0]).__name__))
    return layers


def _can_pack(module: nn.Module) -> bool:
    # Exact types, because a subclass may compute something else, such as scaled embeddings.
    if type(module) is nn.Embedding:
        return module.max_norm is None
    return type(module) is nn.Linear or (is_experts(module) and find_gate(module) is not None)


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
