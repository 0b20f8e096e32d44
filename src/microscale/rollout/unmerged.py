"""LoRA adapters that stay apart from a sampler's weights, as they do in the policy."""

import copy
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..checkpoints.checkpoint import AnyTensor
from ..models.adapters import rewrites_weights
from ..models.mixins import copy_as
from ..models.modules import PackedWeight
from ..models.packing import check_finite
from ..tensor import QuantizedTensor
from ..torch_private import children_of
from .loader import copy_of
from .lora import MERGED, active_adapters, check_plain, plain_name

Pairs = Iterator[tuple[str, AnyTensor]]

# peft's own state dicts leave the adapter's name out.
_ADAPTER = re.compile(
    r"(?P<table>.+\.(lora_\w+|modules_to_save))"
    r"(\.(?!weight$|bias$)(?P<adapter>[^.]+))?(?P<rest>(\..+)?)"
)
_BASE_WRAPPERS = re.compile(r"\.(base_layer|original_module)(?=\.)")


def is_of_adapter(name: str) -> bool:
    return _ADAPTER.fullmatch(name) is not None


def base_name(name: str) -> str:
    """Returns the name that a weight had before peft wrapped its module."""
    return _BASE_WRAPPERS.sub("", name)


def peek(pairs: Pairs) -> tuple[Pairs, bool]:
    """Returns the same pairs, and whether they are adapters and nothing else."""
    held: list[tuple[str, AnyTensor]] = []
    for name, values in pairs:
        if not is_of_adapter(name):
            return itertools.chain(held, iter([(name, values)]), pairs), False
        held.append((name, copy_of(values)))  # The sender may reuse its buffer.
    return iter(held), bool(held)


def frozen_packed_weights(policy: Any) -> dict[str, QuantizedTensor]:
    """Returns the packed weights beneath a policy's adapters. It has none if it has no adapters."""
    if not getattr(policy, "peft_config", None):
        return {}
    modules = policy.named_modules(remove_duplicate=False)
    return {base_name(plain_name(n)): m.tensor for n, m in modules if isinstance(m, PackedWeight)}


def trained_base_weights(policy: Any) -> set[str]:
    """Names the parameters that a policy with adapters trains besides them, such as biases."""
    named = policy.named_parameters() if getattr(policy, "peft_config", None) else ()
    names = (plain_name(name) for name, param in named if param.requires_grad)
    return {base_name(name) for name in names if not is_of_adapter(name)}


def without_adapters(policy: nn.Module) -> Any:
    """Returns the model that peft was given, which shares the policy's weights."""

    def unwrap(module: nn.Module) -> nn.Module:
        while inner := children_of(module).keys() & {"base_layer", "original_module"}:
            module = children_of(module)[inner.pop()]
        return module

    return _sharing_weights(policy, unwrap)


def _sharing_weights(module: nn.Module, choose: Callable[[nn.Module], nn.Module]) -> Any:
    """Copies a tree of modules but not its weights, taking choose(m) in place of each module."""
    if isinstance(module := choose(module), PackedWeight):
        return module
    twin = copy_as(module, type(module))
    children = children_of(twin)
    children |= {k: _sharing_weights(m, choose) for k, m in children.items() if m is not None}
    return twin


def adapter_configs(peft_config: Any) -> dict[str | None, Any]:
    """Returns each active adapter's LoraConfig by name. A lone LoraConfig has the name None."""
    given = active_adapters(peft_config) if isinstance(peft_config, nn.Module) else peft_config
    if given is None:
        raise ValueError(
            "the weights are adapters, whose scale is not among them; pass peft_config=policy"
        )
    named: Any = given if isinstance(given, Mapping) else {None: given}
    configs: dict[str | None, Any] = dict(named)
    for config in configs.values():
        if config is MERGED:
            raise ValueError("the policy has merged an adapter; unmerge it, or send every weight")
        check_plain("a weight", config)
    return configs


class Adapted:
    """`model` is a base model with these adapters. It shares the base's weights."""

    def __init__(self, base: Any, configs: dict[str | None, Any]) -> None:
        from peft.functional import inject_adapter_in_model, set_adapter

        self.configs = copy.deepcopy(configs)
        self.model = _sharing_weights(base, lambda module: module)
        names = [name or "default" for name in configs]
        for name, config in zip(names, copy.deepcopy(configs).values(), strict=True):
            if rewrites_weights(config):
                raise ValueError(
                    f"an adapter that began by {config.init_lora_weights} changed the weights "
                    "beneath it; send every weight of a float policy"
                )
            config.init_lora_weights = False
            with torch.random.fork_rng(devices=[]):  # The trainer's random state must not move.
                inject_adapter_in_model(config, self.model, name)
        if len(names) > 1:
            set_adapter(self.model, names)
        self.model.eval().requires_grad_(False)
        named = self.model.named_parameters(remove_duplicate=False)
        self._params = {name: param for name, param in named if is_of_adapter(name)}

    def take(self, pairs: Iterable[tuple[str, AnyTensor]]) -> Pairs:
        """Writes the adapters' tensors, and yields the others under the base model's names."""
        written: dict[Tensor, set[str]] = {}
        met: set[str] = set()
        for name, values in pairs:
            if (key := self._key(name, met)) is None:
                continue
            if key in self._params:
                param = self._params[key]
                if key in (keys := written.setdefault(param, set())):
                    raise ValueError(f"{name} comes twice in the weights")
                keys.add(key)
                _write(name, param, values)
            elif is_of_adapter(key):
                raise ValueError(
                    f"the weights hold {name}, which the sampler has no place for; packed experts "
                    "take no unmerged adapter, so name only linear layers in target_modules"
                )
            else:
                yield base_name(key), values
        if missing := [name for name, param in self._params.items() if param not in written]:
            raise ValueError(f"the weights lack {missing[0]}")

    def _key(self, name: str, met: set[str]) -> str | None:
        """Returns a tensor's name in `model`, or None if its adapter is not active."""
        only = (next(iter(self.configs)) or "default") if len(self.configs) == 1 else None
        if (found := _ADAPTER.fullmatch(name)) is None:
            # peft's own state dicts give a trained copy of a module the original's name.
            parts = name.split(".")
            copies = (
                ".".join([*parts[:at], f"modules_to_save.{only}", *parts[at:]])
                for at in range(1, len(parts))
            )
            return next((key for key in copies if key in self._params), name)
        adapter = found["adapter"] or only or "default"
        if None in self.configs:
            met.add(adapter)
            if len(met) > 1:
                raise ValueError(
                    f"{name} is of a second adapter; pass peft_config={{name: config}}"
                )
            adapter = "default"
        elif adapter not in self.configs:
            return None
        return f"{found['table']}.{adapter}{found['rest']}"


def _write(name: str, param: Tensor, values: AnyTensor) -> None:
    if not isinstance(values, Tensor) or not values.is_floating_point():
        raise ValueError(f"{name} is of an adapter, so it must be a float tensor")
    if values.shape != param.shape:
        raise ValueError(
            f"{name} has shape {list(values.shape)}, but its config implies {list(param.shape)}"
        )
    # peft computes LoRA in the factors' own dtype, which is often wider than the model's.
    dtype = values.dtype if ".lora_" in name else param.dtype
    param.data = values.to(param.device, dtype, copy=True).contiguous()
    check_finite(name, param)
