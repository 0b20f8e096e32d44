"""Strips a trainer's wrappers from its tensor names, and merges peft's LoRA adapters."""

import copy
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..checkpoints.checkpoint import AnyTensor
from ..models.packing import check_finite
from ..tensor import QuantizedTensor

NamedTensors = Iterable[tuple[str, AnyTensor]] | Mapping[str, AnyTensor]

# DDP, torch.compile, FSDP, activation checkpointing and peft add these parts to names.
_WRAPPERS = re.compile(
    r"^(module\.|_orig_mod\.|_fsdp_wrapped_module\.|base_model\.model\.)+"
    r"|(?<=\.)(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\."
)
_BASE_WRAPPERS = re.compile(r"\.(base_layer|original_module)(?=\.)")
# Names of base weights and LoRA factors. peft nests one ".base_layer" per adapted parameter.
_BASE = re.compile(r"(?P<module>.+?)(?P<wraps>(\.base_layer)+)\.(?P<attribute>\w+)")
_FACTOR = re.compile(
    r"(?P<module>.+?)(?P<wraps>(\.base_layer)*)\.lora_(?P<side>[AB])(\.(?P<adapter>[^.]+))?\.weight"
)
_SAVED = re.compile(r"(?P<module>.+)\.modules_to_save\.(?P<adapter>[^.]+)\.(?P<rest>.+)")
MERGED = object()  # Used in place of the config of an adapter that is already merged.
# With any of these settings, an adapter does more than add B @ A to its weight.
_VARIANTS = (
    "use_dora",
    "use_qalora",
    "use_bdlora",
    "lora_bias",
    "fan_in_fan_out",
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
    "monteclora_config",
    "trainable_token_indices",
)


def unwrapped(named_tensors: NamedTensors) -> Iterator[tuple[str, AnyTensor]]:
    """Yields tensors without wrapper prefixes. All ranks must call it, as it gathers DTensors."""
    for pair in named_tensors.items() if isinstance(named_tensors, Mapping) else named_tensors:
        if not isinstance(pair, tuple | list) or len(pair) != 2 or not isinstance(pair[0], str):
            raise TypeError(
                f"the weights hold a {type(pair).__name__}, but must be (name, tensor) pairs, "
                "as named_parameters() gives them"
            )
        name, values = pair
        if isinstance(values, Tensor):
            values = values.detach()
            values = values.full_tensor() if hasattr(values, "full_tensor") else values
        elif not isinstance(values, QuantizedTensor):
            raise TypeError(f"{name} is a {type(values).__name__}, but must be a tensor")
        if values.device.type == "meta":
            raise ValueError(f"{name} is on the meta device, so it has no values")
        yield plain_name(name), values


def plain_name(name: str) -> str:
    return _WRAPPERS.sub("", name)


def base_name(name: str) -> str:
    """Returns the name that a weight had before peft wrapped its module."""
    return _BASE_WRAPPERS.sub("", name)


def active_adapters(model: Any) -> dict[str, Any] | None:
    """Returns the config of each active adapter by name, or None if the model has no adapters."""
    if not getattr(model, "peft_config", None):
        return None
    active = {}
    for layer in model.modules():
        if hasattr(type(layer), "merged") and not layer.disable_adapters:
            for name in layer.active_adapters:
                active[name] = MERGED if layer.merged else model.peft_config[name]
                if name in getattr(layer, "scaling", ()) and not layer.merged:
                    alpha, rank = layer.lora_alpha[name], layer.r[name]
                    if layer.scaling[name] not in (alpha / rank, alpha / math.sqrt(rank)):
                        raise ValueError(f"the adapter {name} has been rescaled; merge it first")
    return active


@dataclass
class _Wrapped:
    """The base weights and LoRA factors of one module that have arrived so far."""

    depth: int = 0
    bases: dict[str, Tensor] = field(default_factory=dict)
    # Maps (number of ".base_layer" wrappers, adapter name) to the LoRA factors "A" and "B".
    factors: dict[tuple[int, str], dict[str, Tensor]] = field(default_factory=dict)


class LoraMerger:
    """Merges LoRA adapters. `peft_config` is a model, a LoraConfig, or LoraConfigs by name."""

    def __init__(self, peft_config: Any, is_transposed: Callable[[str], bool]) -> None:
        is_model = isinstance(peft_config, torch.nn.Module)
        self._given: Any = active_adapters(peft_config) if is_model else peft_config
        self._is_transposed, self._met = is_transposed, set[str]()
        self._only: str | None = None  # The adapter that a single LoraConfig is taken to describe.
        self._waiting: dict[str, _Wrapped] = {}

    def merged(self, named: Iterable[tuple[str, AnyTensor]]) -> Iterator[tuple[str, AnyTensor]]:
        """Yields the weights with adapters merged in, holding each until its LoRA factors come."""
        originals: dict[str, AnyTensor] = {}  # Yielded last, unless modules_to_save replaces them.
        replaced = set()
        for name, values in named:
            base, factor = _BASE.fullmatch(name), _FACTOR.fullmatch(name)
            found = factor or base
            yield from self._release(found["module"] if found else None)
            if saved := _SAVED.fullmatch(name):
                if self._config(name, saved["adapter"]) is not None:
                    replaced.add(key := f"{saved['module']}.{saved['rest']}")
                    originals.pop(key, None)
                    yield key, values
            elif base and values.shape[1:] == ():
                yield f"{base['module']}.{base['attribute']}", values
            elif found:
                self._hold(found, values)
            elif ".lora_" in name:
                raise ValueError(f"{name} is of an adapter that is not plain LoRA; merge it first")
            elif ".original_module." not in name:
                # A submodule of adapted experts, such as their norm, is inside the wrapper too.
                yield name.replace(".base_layer", ""), values
            elif (key := name.replace(".original_module.", ".")) not in replaced:
                originals[key] = copy.deepcopy(values)
        yield from self._release(None, is_last=True)
        yield from originals.items()

    def in_use(self, buffers: Iterable[tuple[str, AnyTensor]]) -> dict[str, AnyTensor]:
        """Returns buffers by their unwrapped names. A module's trained copy replaces the module."""
        found: dict[str, AnyTensor] = {}
        adapters = self._given if isinstance(self._given, Mapping) else [self._only]
        for name, values in buffers:
            if (saved := _SAVED.fullmatch(name)) is None:
                found.setdefault(base_name(name), values)
            elif saved["adapter"] in adapters:
                found[f"{saved['module']}.{saved['rest']}"] = values
        return found

    def check_complete(self) -> None:
        """Raises if an expected adapter never came. If none came, they are assumed merged."""
        if self._met and isinstance(self._given, Mapping):
            for adapter in self._given.keys() - self._met:
                met = ", ".join(sorted(self._met))
                raise ValueError(f"the weights lack the adapter {adapter!r}; they have {met}")

    def _hold(self, found: re.Match[str], values: AnyTensor) -> None:
        name, depth = found[0], found["wraps"].count(".")
        if not isinstance(values, Tensor):
            raise ValueError(f"{name} is quantized, so no adapter can be merged into it")
        wrapped = self._waiting.setdefault(found["module"], _Wrapped())
        # Keep copies, since the sender may reuse one buffer for all its tensors.
        if found.re is _BASE:
            wrapped.depth, wrapped.bases[found["attribute"]] = depth, values.clone()
        else:
            check_finite(name, values)
            pair = wrapped.factors.setdefault((depth, found["adapter"] or "default"), {})
            pair[found["side"]] = values.to(torch.float32, copy=True)

    def _release(self, current: str | None, is_last: bool = False) -> Iterator[tuple[str, Tensor]]:
        for module, wrapped in list(self._waiting.items()):
            depths = {depth for depth, _ in wrapped.factors}
            is_complete = wrapped.bases and len(depths) == wrapped.depth
            is_complete = is_complete and all(len(pair) == 2 for pair in wrapped.factors.values())
            if is_last and not is_complete:
                raise ValueError(
                    f"the weights lack a part of {module}: its lora_A, its lora_B, or its base, "
                    "which must not be tied to another layer"
                )
            if is_complete and module != current:
                for (_, adapter), pair in self._waiting.pop(module).factors.items():
                    self._merge(module, wrapped.bases, adapter, pair["A"], pair["B"])
                while wrapped.bases:
                    attribute, values = wrapped.bases.popitem()
                    yield f"{module}.{attribute}", values

    def _merge(
        self, module: str, bases: dict[str, Tensor], adapter: str, a: Tensor, b: Tensor
    ) -> None:
        config = self._config(f"{module}.lora_A.{adapter}.weight", adapter)
        if config is None or config is MERGED:
            return
        for attribute, base in bases.items():
            stack = base if base.ndim == 3 else base[None]
            stack = stack.mT if self._is_transposed(f"{module}.{attribute}") else stack
            rank, left = divmod(len(a), len(stack))
            if (a.shape[1:], b.shape, left) == (stack.shape[2:], (stack.shape[1], len(a)), 0):
                if sum(other.shape == base.shape for other in bases.values()) > 1:
                    raise ValueError(
                        f"{module}.lora_A fits several of that module's weights; merge it first"
                    )
                key = module if attribute == "weight" else f"{module}.{attribute}"
                gain = _alpha(config, key) / (math.sqrt(rank) if config.use_rslora else rank)
                # A's rows are ordered [expert, rank], and B's columns [rank, expert].
                downs, ups = a.unflatten(0, (-1, rank)), b.unflatten(1, (rank, -1)).unbind(2)
                with torch.autocast(base.device.type, enabled=False):
                    for matrix, down, up in zip(stack, downs, ups, strict=True):
                        matrix += (up @ down * gain).to(matrix.device)
                return
        raise ValueError(
            f"{module}.lora_A is {list(a.shape)} and lora_B is {list(b.shape)}, "
            "which fit none of that module's weights"
        )

    def _config(self, name: str, adapter: str) -> Any:
        """Returns the adapter's config, or None if the adapter is not to be merged."""
        self._met.add(adapter)
        if self._given is None:
            raise ValueError(
                f"{name} is of an adapter, whose scale is not among the tensors; "
                "pass peft_config=policy"
            )
        if isinstance(self._given, Mapping):
            config = self._given.get(adapter)
        elif self._only in (None, adapter):
            config, self._only = self._given, adapter
        else:
            raise ValueError(f"{name} is of a second adapter; pass peft_config={{name: config}}")
        if config not in (None, MERGED):
            check_plain(name, config)
        return config


def check_plain(name: str, config: Any) -> None:
    if not hasattr(config, "lora_alpha"):
        raise TypeError(f"peft_config holds a {type(config).__name__}, not a LoraConfig")
    if variants := [setting for setting in _VARIANTS if getattr(config, setting, None)]:
        raise ValueError(f"{name} is of an adapter with {variants[0]}; merge it first")


def _alpha(config: Any, key: str) -> float:
    from peft.utils.other import get_pattern_key

    patterns = config.alpha_pattern or {}
    return patterns.get(get_pattern_key(list(patterns), key), config.lora_alpha)
