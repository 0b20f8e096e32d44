"""peft's LoRA on packed experts. This module imports peft, so it is imported only when in use.

While peft injects an adapter, each packed stack is shown to it as a parameter of the original's
shape. So its own code chooses the targets, ranks, keys and shapes, as on the unpacked model.
"""

import contextlib
import copy
import re
from collections.abc import Iterator
from typing import Any

import torch
from peft.tuners import lora
from peft.utils.transformers_weight_conversion import convert_peft_config_for_transformers
from torch import Tensor, nn

from ..torch_private import children_of, own_parameters
from .distributed import DistributedExperts
from .host_experts import HostExperts
from .low_rank import LowRank
from .modules import PackedExperts, PackedWeight
from .peft_support import packed_targets, refuse_merge

# peft's ParamWrapper refuses these settings, or they copy modules while it injects.
_UNSUPPORTED = (
    "lora_dropout",
    "lora_bias",
    "fan_in_fan_out",
    "use_dora",
    "velora_config",
    "kasa_config",
    "alora_invocation_tokens",
    "arrow_config",
    "use_bdlora",
    "monteclora_config",
    "layer_replication",
)
_EXTENDED_TO_EXPERTS = {"gate_proj", "up_proj", "down_proj", "w1", "w2", "w3"}


# peft recognizes this class by its name.
class ParamWrapper(lora.ParamWrapper):
    """Hands its factors to the packed experts, where peft's would add them to the whole stack."""

    def terms(self) -> list[LowRank]:
        active = [] if self.disable_adapters else self.active_adapters
        return [self._term(name) for name in active if name in self.lora_A]

    def _term(self, adapter: str) -> LowRank:
        experts: Any = self.get_base_layer()
        stack, layout, count = self.parameter_name, experts.source.layout, self.num_experts
        a: Any = self.lora_A[adapter].weight
        b: Any = self.lora_B[adapter].weight
        # A's rows are ordered [expert, rank], and B's columns [rank, expert].
        a, b = a.unflatten(0, (count, -1)), b.unflatten(1, (-1, count)).permute(2, 0, 1)
        # peft takes a stack for [E, N, K] unless its module has is_transposed. Llama 4's has not.
        if (stack in layout.transposed) != experts.source.is_transposed:
            a, b = b.mT, a.mT
        is_interleaved = layout.is_interleaved and stack == layout.weights[0]
        return LowRank(stack, a, b, self.scaling[adapter], is_interleaved)

    def forward(self, x: Tensor, *arguments: Any, **options: Any) -> Any:
        if options.pop("adapter_names", None) is not None:
            raise ValueError("adapters on experts cannot be mixed in a batch; use set_adapter")
        if terms := self.terms():
            options["low_rank"] = [*options.get("low_rank", ()), *terms]
        return self.base_layer(x, *arguments, **options)

    def merge(self, safe_merge: bool = False, adapter_names: list[str] | None = None) -> None:
        names = self.active_adapters if adapter_names is None else adapter_names
        if any(name in self.lora_A for name in names):
            refuse_merge(self.parameter_name)


def obstacle(model: nn.Module, config: Any) -> str | None:
    """Says why the model's packed experts cannot take this adapter, if they cannot."""
    if config.peft_type != "LORA":
        return "only LoRA adapts packed experts"
    if settings := [name for name in _UNSUPPORTED if getattr(config, name, None)]:
        return f"peft cannot adapt experts with {settings[0]}, so leave that unset"
    if config.init_lora_weights not in (True, False, "gaussian"):
        return "on packed experts, init_lora_weights must be True, False or 'gaussian'"
    for name, experts in _experts(model).items():
        if isinstance(experts, HostExperts | DistributedExperts):
            return "to adapt experts, load them without experts_device and expert_parallel"
        if experts.source is None:
            return "these experts were pickled without their original layout, so load them again"
        if experts.source.layout.merged_by:
            return "peft cannot adapt experts whose block reads their weights, as DBRX's does"
        if any(f"{target}." in f"{name}." for target in config.modules_to_save or ()):
            return "experts in modules_to_save take no adapter"
    try:
        _converted(model, config)
    except ValueError as error:
        return str(error).rstrip(".")
    # peft extends "all-linear" to experts. That would multiply what an older program trains.
    if not config.inference_mode and not packed_targets(model, config):
        return "to adapt experts, name their weights in target_parameters"
    return None


def _converted(model: nn.Module, config: Any) -> Any:
    """Returns a copy of the config, with the targets that peft gives it on the unpacked model."""
    with _as_parameters(model):
        convert_peft_config_for_transformers(config := copy.deepcopy(config), model, None)
    return config


@contextlib.contextmanager
def adapting_experts(model: nn.Module, config: Any) -> Iterator[None]:
    """Lets peft inject an adapter, which has no `obstacle`, into the packed experts."""
    try:
        with _as_parameters(model):
            yield
    finally:
        for module in model.modules():
            if type(module) is lora.ParamWrapper and isinstance(module.get_param(), PackedWeight):
                module.__class__ = ParamWrapper


@contextlib.contextmanager
def skipping_experts(model: nn.Module, config: Any) -> Iterator[dict[str, str]]:
    """Lets peft inject an adapter into the other layers. Yields the `packed_targets` that it skips.

    The stacks are excluded meanwhile: they are modules, which a target like "down_proj" matches.
    """
    skipped: dict[str, str] = {}
    if config.peft_type == "LORA" and all(e.source for e in _experts(model).values()):
        with contextlib.suppress(ValueError):
            skipped = packed_targets(model, _converted(model, config))
    stacks = {f"{path}.{name}" for path, m in _experts(model).items() for name in children_of(m)}
    with contextlib.ExitStack() as stack:
        if hasattr(config, "exclude_modules"):
            stack.callback(setattr, config, "exclude_modules", own := config.exclude_modules)
            if own and isinstance(own, str):
                config.exclude_modules = "|".join([own, *map(re.escape, stacks)])
            else:
                config.exclude_modules = stacks.union(own or ())
        yield skipped
    if config.peft_type == "LORA" and isinstance(config.target_modules, set):
        _qualify_targets(model, config)


def _qualify_targets(model: nn.Module, config: Any) -> None:
    """Names a layer such as a shared expert's "up_proj" together with its parent.

    On the original model peft would extend the bare name to the experts, which have no adapter.
    """
    bare = config.target_modules & _EXTENDED_TO_EXPERTS
    paths = (name.split(".") for name, m in model.named_modules() if isinstance(m, lora.Linear))
    found = [path for path in paths if path[-1] in bare]
    config.target_modules -= {path[-1] for path in found}
    config.target_modules |= {".".join(path[-2:]) for path in found}


def refuse_reordered(model: nn.Module, config: Any) -> None:
    targets = getattr(config, "target_parameters", None) or ()
    for name, experts in _experts(model).items():
        for attribute, _ in experts.named_parameters(recurse=False):
            key = f".{name}.{attribute}".replace(".base_layer", "")
            is_target = any(key.endswith(f".{target}") for target in targets)
            if is_target and experts.source and experts.source.is_reordered(attribute):
                raise ValueError(
                    f"target_parameters name {key[1:]}, which packed experts hold in another "
                    "order, so that its adapter would not fit the unpacked model; leave it out"
                )


def _experts(model: nn.Module) -> dict[str, Any]:
    return {name: m for name, m in model.named_modules() if isinstance(m, PackedExperts)}


def _stack_names(model: nn.Module) -> set[str]:
    return {name for experts in _experts(model).values() for name in children_of(experts)}


@contextlib.contextmanager
def _as_parameters(model: nn.Module) -> Iterator[None]:
    """Replaces each packed stack with one NaN, expanded to the original parameter's shape."""

    def refill(table: dict[str, Any], entries: dict[str, Any]) -> None:
        table.clear()
        table.update(entries)

    with contextlib.ExitStack() as stack:
        for experts in _experts(model).values():
            children, parameters = children_of(experts), own_parameters(experts)
            for table in (children, parameters):
                stack.callback(refill, table, dict(table))
            if not hasattr(experts, "is_transposed"):
                experts.is_transposed = experts.source.is_transposed
                stack.callback(delattr, experts, "is_transposed")
            # peft nests its wrappers in the order of the parameters, and that decides the keys.
            for name, shape in experts.source.shapes.items():
                if isinstance(weight := children.get(name), PackedWeight):
                    value = torch.full((), torch.nan, dtype=weight.dtype, device=weight.device)
                    parameters[name] = nn.Parameter(value.expand(shape), requires_grad=False)
                    del children[name]
                elif name in parameters:
                    parameters[name] = parameters.pop(name)
        yield


def drop_from_experts(model: nn.Module, adapter: str, missing: set[str]) -> set[str]:
    """Takes an adapter off the packed experts if all its keys there are `missing`. Returns those.

    An adapter whose experts were skipped in training can still name them, as by "up_proj".
    """
    wrappers = {n: m for n, m in model.named_modules() if isinstance(m, ParamWrapper)}
    return _drop_if_missing(model, wrappers, adapter, missing)


def drop_from_namesakes(model: nn.Module, adapter: str, missing: set[str]) -> set[str]:
    """The same for linear layers that share a stack's name, which stored adapters may lack."""
    stacks = _stack_names(model)
    wrappers = {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, lora.Linear) and name.rpartition(".")[2] in stacks
    }
    return _drop_if_missing(model, wrappers, adapter, missing)


def _drop_if_missing(
    model: nn.Module, wrappers: dict[str, Any], adapter: str, missing: set[str]
) -> set[str]:
    wrappers = {name: wrapper for name, wrapper in wrappers.items() if adapter in wrapper.lora_A}
    keys = {f"{name}.lora_{side}.{adapter}.weight" for name in wrappers for side in "AB"}
    if not keys <= missing:
        return set()
    for name, wrapper in reversed(wrappers.items()):  # Inner wrappers go first, while names hold.
        if len(wrapper.lora_A) == 1:
            model.set_submodule(name, wrapper.base_layer)
        else:
            del wrapper.lora_A[adapter], wrapper.lora_B[adapter]
    return keys
