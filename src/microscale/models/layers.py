"""Finds the weights of a model that can be packed, by their modules' types and shapes."""

from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from ..backends.interface import Gate
from ..backends.reference.products import apply_gate

EXPERT_WEIGHTS = ("gate_up_proj", "down_proj")
_EXPERT_BIASES = ("gate_up_proj_bias", "down_proj_bias")


@dataclass
class Weight:
    """One parameter. Tied layers give it several owners, each as (module name, attribute)."""

    kind: str  # one of recipe.KINDS
    owners: list[tuple[str, str]]

    @property
    def names(self) -> list[str]:
        return [f"{module}.{attribute}" for module, attribute in self.owners]


@dataclass
class Layers:
    weights: list[Weight] = field(default_factory=list)
    # Matrices that we have no packed module for, as (kind, name, module type).
    unsupported: list[tuple[str, str, str]] = field(default_factory=list)


def is_experts(module: nn.Module) -> bool:
    """Whether transformers runs this module through its interface for fused experts."""
    return hasattr(module, "is_concatenated") and hasattr(module, "is_transposed")


def to_moe_order(values: Tensor, experts: nn.Module, attribute: str) -> Tensor:
    """One of these experts' weights or biases, untransposed and with the gate's rows first.

    Those of any other module stay as they are.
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


def owner_of(model: nn.Module, name: str) -> tuple[nn.Module, str]:
    """The module that holds the parameter `name`, and the attribute that it is there."""
    module, _, attribute = name.rpartition(".")
    return model.get_submodule(module), attribute


def in_packed_order(model: nn.Module, name: str, values: Tensor) -> Tensor:
    """Values shaped like the parameter `name`, arranged as its packed module wants them."""
    return to_moe_order(values, *owner_of(model, name))


def packed_shape(model: nn.Module, name: str) -> tuple[int, ...]:
    """The shape that the parameter `name` has once it is packed."""
    module, attribute = owner_of(model, name)
    values = getattr(module, attribute)
    is_transposed = is_experts(module) and module.is_transposed and attribute in EXPERT_WEIGHTS
    return tuple((values.mT if is_transposed else values).shape)


def find_gate(experts: nn.Module) -> Gate | None:
    """Our gate that computes what these experts' does, or None if they do anything more.

    The module's own function is tried on sample values, which no naming of it can mislead.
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
    theirs = experts._apply_gate(ours if experts.is_concatenated else pairs.flatten(1))  # type: ignore[operator]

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
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None  # type: ignore[operator]
    routers = _find_routers(model)
    by_parameter: dict[int, list[tuple[str, str, nn.Module]]] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        for attribute, parameter in module.named_parameters(recurse=False):
            is_bias = is_experts(module) and attribute in _EXPERT_BIASES
            if parameter.ndim >= 2 and not is_bias and module not in routers:
                by_parameter.setdefault(id(parameter), []).append((name, attribute, module))

    layers = Layers()
    for owners in by_parameter.values():
        modules = [module for _, _, module in owners]
        name, attribute, first = owners[0]
        if any(module is head or isinstance(module, nn.Embedding) for module in modules):
            kind = "embeddings"
        else:
            kind = "experts" if is_experts(first) else "linear"
        if odd := [module for module in modules if not _can_pack(module)]:
            layers.unsupported.append((kind, f"{name}.{attribute}", type(odd[0]).__name__))
        else:
            layers.weights.append(Weight(kind, [owner[:2] for owner in owners]))
    return layers


def _can_pack(module: nn.Module) -> bool:
    # Exact types, because a subclass may compute something else, such as scaled embeddings.
    if type(module) is nn.Embedding:
        return module.max_norm is None
    return type(module) is nn.Linear or (is_experts(module) and find_gate(module) is not None)


def _find_routers(model: nn.Module) -> set[nn.Module]:
    """Beside some experts, a module whose one matrix has a row for each of them."""
    routers: set[nn.Module] = set()
    for parent in model.modules():
        heights = {height for child in parent.children() for height in _router_heights(child)}
        for child in parent.children() if heights else ():
            matrices = [p for p in child.parameters() if p.ndim >= 2]
            if len(matrices) == 1 and matrices[0].ndim == 2 and len(matrices[0]) in heights:
                routers.update(child.modules())
    return routers


def _router_heights(module: nn.Module) -> set[int]:
    """How many rows a router would have, if this module is a set of experts."""
    if isinstance(module, nn.ModuleList | nn.ModuleDict):
        return {len(module)}
    if isinstance(module, nn.Conv1d):
        return set()
    counts = {len(p) for p in module.parameters(recurse=False) if p.ndim == 3}
    return counts | {1} if is_experts(module) else counts  # one row gates a shared expert
