"""LoRA adapters that stay apart from a sampler's weights, as they do in the policy."""

import collections
import copy
import functools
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
from ..models.peft_support import packed_targets
from ..tensor import QuantizedTensor, unprepared
from ..torch_private import children_of
from .loader import copy_of, same_values
from .lora import MERGED, active_adapters, base_name, check_plain, plain_name

Pairs = Iterator[tuple[str, AnyTensor]]

# peft's own state dicts leave the adapter's name out.
_ADAPTER = re.compile(
    r"(?P<table>.+\.(lora_\w+|modules_to_save))"
    r"(\.(?!weight$|bias$)(?P<adapter>[^.]+))?(?P<rest>(\..+)?)"
)
# peft's own state dicts may hold biases, and hold the embeddings or the head if they are adapted.
_SAVED_WITH_ADAPTERS = re.compile(r"\.bias$|\b(embed_tokens|lm_head)\.base_layer\.")


def is_of_adapter(name: str) -> bool:
    return _ADAPTER.fullmatch(name) is not None


def peek(pairs: Pairs, peft_config: Any) -> tuple[Pairs, bool]:
    """Returns the same pairs, and whether they are adapters and what peft saves with them."""
    configs = getattr(peft_config, "peft_config", peft_config)
    configs = configs.values() if isinstance(configs, Mapping) else [configs]
    modules = [name for c in configs for name in getattr(c, "modules_to_save", None) or ()]

    def is_of_base(name: str, _: AnyTensor) -> bool:
        is_copy = any(f"{module}." in name for module in modules)
        return not (is_of_adapter(name) or is_copy or _SAVED_WITH_ADAPTERS.search(name))

    pairs, names, found = _look_ahead(pairs, is_of_base)
    return pairs, found is None and any(map(is_of_adapter, names))


def peek_over_packed(
    pairs: Pairs, policy: Any, replaces_packed: Callable[[str], bool]
) -> tuple[Pairs, bool]:
    """Returns the same pairs, and whether they go over the packed weights of a policy.

    The alternative is another model's weights, which include those that the policy has packed.
    """
    own = {param.data_ptr() for param in policy.parameters()}

    def settles(name: str, values: AnyTensor) -> bool:
        is_own = isinstance(values, Tensor) and values.data_ptr() in own
        return is_own or is_of_adapter(name) or is_packed_part(name) or replaces_packed(name)

    pairs, _, found = _look_ahead(pairs, settles)
    return pairs, found is None or not replaces_packed(found)


def _look_ahead(
    pairs: Pairs, is_wanted: Callable[[str, AnyTensor], bool]
) -> tuple[Pairs, list[str], str | None]:
    """Returns the same pairs, the names before the first one that is wanted, and its name."""
    held, found = collections.deque[tuple[str, AnyTensor]](), None
    for name, values in pairs:
        if is_wanted(name, values):
            found, pairs = name, itertools.chain([(name, values)], pairs)
            break
        held.append((name, copy_of(values)))  # The sender may reuse its buffer.
    freeing = (held.popleft() for _ in range(len(held)))
    return itertools.chain(freeing, pairs), [name for name, _ in held], found


def is_packed_part(name: str) -> bool:
    """Returns whether a packed model's state dict would have this entry for a packed weight."""
    return name.endswith((".codes", ".scales", ".global_scale", ".label"))


def without_packed(pairs: Pairs, shared: Mapping[str, QuantizedTensor]) -> Pairs:
    """Leaves out the packed weights of a policy's state dict, which the sampler shares."""
    unpacked = functools.lru_cache(1)(lambda name: unprepared(shared[name]))
    for name, values in pairs:
        if not is_packed_part(name):
            yield name, values
            continue
        weight, _, part = name.rpartition(".")
        if weight not in shared:
            raise ValueError(
                f"{name} is part of a packed weight, which the sampler takes only from the "
                "policy; pass peft_config=policy"
            )
        if part != "label" and not same_values(getattr(unpacked(weight), part), values):
            raise ValueError(f"{name} is not the policy's; pass its own policy as peft_config")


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


def without_adapters(policy: Any) -> Any:
    """Returns the model that peft was given, which shares the policy's weights."""
    for name, config in policy.peft_config.items():
        if getattr(config, "trainable_token_indices", None):
            raise ValueError(
                f"the adapter {name} has trainable_token_indices, which a sampler cannot follow "
                "over packed weights; train the whole embeddings with modules_to_save"
            )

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
        self.trained: set[str] = set()  # The base's weights that these configs train too.
        names = [name or "default" for name in configs]
        for name, config in zip(names, copy.deepcopy(configs).values(), strict=True):
            if rewrites_weights(config):
                raise ValueError(
                    f"an adapter that began by {config.init_lora_weights} changed the weights "
                    "beneath it; send every weight of a float policy"
                )
            config.init_lora_weights = config.inference_mode = False
            with torch.random.fork_rng(devices=[]):  # The trainer's random state must not move.
                inject_adapter_in_model(config, self.model, name)
            self.trained |= trained_base_weights(self.model)
        if len(names) > 1:
            set_adapter(self.model, names)
        self.model.eval().requires_grad_(False)
        named = self.model.named_parameters(remove_duplicate=False)
        self._params = {name: param for name, param in named if is_of_adapter(name)}
        # A module's trained copy has buffers of its own, such as a router's bias.
        buffers = self.model.named_buffers(remove_duplicate=False)
        self._buffers = {name: buffer for name, buffer in buffers if is_of_adapter(name)}

    def take(self, pairs: Iterable[tuple[str, AnyTensor]], buffers: Pairs) -> Pairs:
        """Writes the adapters' tensors, and yields the others under the base model's names.

        The policy's `buffers` fill in for those of the adapters that `pairs` lacks.
        """
        from ..models.expert_lora import drop_from_experts

        written: dict[Tensor, set[str]] = {}
        met: set[str] = set()
        for name, values in buffers:
            if is_of_adapter(name) and (key := self._key(name, set())) in self._buffers:
                _write_buffer(name, self._buffers[key], values)
        for name, values in pairs:
            if (key := self._key(name, met)) is None:
                continue
            if key in self._params:
                param = self._params[key]
                if key in (keys := written.setdefault(param, set())):
                    raise ValueError(f"{name} comes twice in the weights")
                keys.add(key)
                _write(name, param, values)
            elif key in self._buffers:
                _write_buffer(name, self._buffers[key], values)
            elif is_of_adapter(key):
                raise ValueError(
                    f"the weights hold {name}, which the sampler has no place for; pass the policy "
                    "that they are from as peft_config"
                )
            else:
                yield base_name(key), values
        missing = {name for name, param in self._params.items() if param not in written}
        for adapter, config in self.configs.items():
            # An adapter may skip experts that only its target_modules name, as the policy's has.
            if missing and not packed_targets(self.model, config):
                missing -= drop_from_experts(self.model, adapter or "default", missing)
        if missing:
            raise ValueError(f"the weights lack {min(missing)}")
        self._params = {name: param for name, param in self._params.items() if param in written}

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
            return next((k for k in copies if k in self._params or k in self._buffers), name)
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


def _write_buffer(name: str, buffer: Tensor, values: AnyTensor) -> None:
    if not isinstance(values, Tensor) or values.shape != buffer.shape:
        raise ValueError(f"{name} must be a plain tensor of shape {list(buffer.shape)}")
    check_finite(name, buffer.copy_(values))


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
