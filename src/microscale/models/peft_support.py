"""Makes peft either train or refuse the packed weights that it would silently skip.

peft looks for parameters, and a packed weight is not one. peft offers no hook, so a few of its
functions are wrapped. They act as before on a model without packed weights or attached towers.
"""

import contextlib
import functools
import inspect
import json
import sys
import warnings
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import torch
from torch import nn

from ..ops.codec import dequantize
from ..tensor import QuantizedTensor
from .experts import EXPERT_WEIGHTS, UNGATED_WEIGHTS
from .mixins import copy_as, own_class
from .tensor_reads import TensorReads
from .towers import in_tower, tower_names, whole_skeleton

_UNPACK_REMEDY = (
    "leave those weights unpacked, as Recipe(experts=None, linear=...) does for experts"
)
_MERGE_REMEDY = "merge it into the original model and quantize that"
_FIND_TIES = "_get_module_names_tied_with_embedding"
_FIND_LINEAR = "_maybe_include_all_linear_layers"


def watch_for_peft() -> None:
    """Wraps peft once a program has imported it, since peft is optional and slow to import.

    A module registration hook is early enough, as peft's wrappers first register the inner module.
    """

    def on_registration(*_: Any) -> None:
        if hasattr(sys.modules.get("peft"), "get_peft_model"):
            _wrap_peft()

    nn.modules.module.register_module_module_registration_hook(on_registration)


@functools.cache
def _wrap_peft() -> None:
    peft = sys.modules["peft"]
    tuner, saver = peft.tuners.tuners_utils.BaseTuner, peft.utils.other.ModulesToSaveWrapper
    tuner.inject_adapter = _checking_targets(tuner.inject_adapter)
    tuner.merge_adapter = _checking_merge(tuner.merge_adapter)
    tuner.merge_and_unload = _checking_merge(tuner.merge_and_unload)
    saver.update = _unpacking_copies(saver.update)
    models = peft.peft_model
    models.set_peft_model_state_dict = _reading_packed_copies(models.set_peft_model_state_dict)
    for module in (peft.tuners.tuners_utils, peft.utils.other):
        if hasattr(module, _FIND_TIES):
            setattr(module, _FIND_TIES, _finding_packed_ties(getattr(module, _FIND_TIES)))
    if find := getattr(peft.tuners.tuners_utils, _FIND_LINEAR, None):
        setattr(peft.tuners.tuners_utils, _FIND_LINEAR, _skipping_attached_towers(find))


def _skipping_attached_towers(find: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """Makes "all-linear" give a text class the same adapter with or without towers attached."""

    @functools.wraps(find)
    def find_linear(peft_config: Any, model: Any) -> Any:
        was_text = isinstance(getattr(peft_config, "target_modules", None), str)
        config = find(peft_config, model)
        if was_text and whole_skeleton(model) and isinstance(config.target_modules, set):
            towers = tower_names(model)
            config.target_modules = {n for n in config.target_modules if not in_tower(n, towers)}
        return config

    return find_linear


def _finding_packed_ties(find: Callable[[Any], list[str]]) -> Callable[[Any], list[str]]:
    @functools.wraps(find)
    def find_ties(model: Any) -> list[str]:
        base = model.get_base_model() if hasattr(model, "get_base_model") else model
        base = base.model if hasattr(base, "tuner_layer_cls") else base
        layers = _packed_layers(base)
        tables = {layer.weight for _, layer in layers if isinstance(layer, nn.Embedding)}
        heads = [
            n for n, layer in layers if isinstance(layer, nn.Linear) and layer.weight in tables
        ]
        return [*find(model), *heads]

    return find_ties


def _checking_targets(inject: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(inject)
    def inject_adapter(self: Any, model: Any, adapter_name: str, *rest: Any, **more: Any) -> None:
        config = self.peft_config[adapter_name]
        saved = () if config.inference_mode else getattr(config, "modules_to_save", None) or ()
        for name, module in _packed_layers(model):
            is_saved = any(f"{target}." in f"{name}." for target in saved)
            if is_saved and not isinstance(module, nn.Linear | nn.Embedding):
                raise ValueError(
                    f"modules_to_save includes packed experts ({name}), which cannot be trained; "
                    + _UNPACK_REMEDY
                )
        from . import expert_lora

        expert_lora.refuse_reordered(model, config)
        has_experts = any(_is_stack(module) for module in model.modules())
        obstacle = expert_lora.obstacle(model, config) if has_experts else None
        adapts_experts = has_experts and obstacle is None
        remedy = f"{obstacle}, or {_UNPACK_REMEDY}" if obstacle else _UNPACK_REMEDY
        packed = packed_targets(model, config, adapts_experts)
        # peft turns target_modules such as up_proj into bare expert parameter names, and saves them
        # even if they got no adapter. So a saved adapter is checked by its tensors when it loads.
        may_be_saved = config.inference_mode or packed.keys() <= {*EXPERT_WEIGHTS, *UNGATED_WEIGHTS}
        if packed and not (may_be_saved and config.target_modules):
            raise ValueError(
                f"the adapter's target_parameters name {min(packed.values())}, which is packed and "
                f"cannot take one; {remedy}, or name linear layers in target_modules"
            )
        skipped: dict[str, str] = {}
        with contextlib.ExitStack() as stack:
            # peft wants all adapters to target the same parameters, which skipped experts upset.
            for other in self.peft_config.values() if has_experts else ():
                own = getattr(other, "target_parameters", None)
                if own and other is not config and not packed_targets(model, other):
                    stack.callback(setattr, other, "target_parameters", own)
                    other.target_parameters = None
            if adapts_experts:
                stack.enter_context(expert_lora.adapting_experts(model, config))
            elif has_experts:
                skipped = stack.enter_context(expert_lora.skipping_experts(model, config))
            inject(self, model, adapter_name, *rest, **more)
        if packed := skipped | packed_targets(model, config, adapts_experts):
            _skip_targets(config, packed, remedy)

    return inject_adapter


def _skip_targets(config: Any, packed: dict[str, str], remedy: str) -> None:
    config.target_parameters = sorted(set(config.target_parameters or ()) - packed.keys()) or None
    warnings.warn(
        f"the adapter's targets also name packed weights, such as {min(packed.values())}; "
        f"these get no adapter: {remedy}",
        stacklevel=1,
    )


def skip_unsaved_experts(model: Any, adapter: str, missing: Iterable[str]) -> set[str]:
    """Takes a loaded adapter off the packed experts if it has no tensors for any of them.

    Returns the keys that are no longer `missing`. Their factors would otherwise keep their initial
    values, which transformers makes random.
    """
    from .expert_lora import drop_from_experts, drop_from_namesakes

    config, missing = model.peft_config[adapter], set(missing)
    if not getattr(config, "target_modules", None):
        return set()
    if experts := drop_from_experts(model, adapter, missing):
        _skip_targets(config, packed_targets(model, config), "it has no tensors for them")
    if namesakes := drop_from_namesakes(model, adapter, missing):
        name = min(namesakes).partition(".lora_")[0]
        message = f"the adapter has no tensors for layers such as {name}; these get no adapter"
        warnings.warn(message, stacklevel=1)
    return experts | namesakes


def _checking_merge(merge: Callable[..., Any]) -> Callable[..., Any]:
    """Refuses before the first layer is merged, since a float layer would stay changed."""

    @functools.wraps(merge)
    def checked(self: Any, *arguments: Any, **options: Any) -> Any:
        given = inspect.signature(merge).bind(self, *arguments, **options).arguments
        names = given.get("adapter_names")
        for path, layer in self.model.named_modules():
            if hasattr(layer, "adapter_layer_names") and hasattr(layer, "base_layer"):
                attribute = getattr(layer, "parameter_name", "weight")
                tables = [getattr(layer, table) for table in layer.adapter_layer_names]
                chosen = layer.active_adapters if names is None else names
                is_packed = isinstance(getattr(layer.get_base_layer(), attribute, 0), TensorReads)
                if is_packed and any(name in table for table in tables for name in chosen):
                    refuse_merge(f"{path}.{attribute}".replace(".base_layer", ""))
        return merge(self, *arguments, **options)

    return checked


def refuse_merge(name: str) -> NoReturn:
    raise RuntimeError(
        f"{name} is packed, and rounding it again would erase changes under half a step; keep the "
        f"adapter unmerged, or save it, {_MERGE_REMEDY}"
    )


def refuse_adapter_keys(keys: Iterable[str]) -> None:
    """Raises if any of these unmatched state dict keys of packed modules is a LoRA tensor."""
    if found := [key for key in keys if ".lora_" in key]:
        raise ValueError(
            f"the adapter holds {min(found)}, but these packed experts cannot take one; check that "
            "its target_parameters name them, and load them without experts_device and "
            f"expert_parallel, or {_MERGE_REMEDY}"
        )


@functools.cache
def guard_load_adapter() -> None:
    """Makes transformers' `load_adapter` act on packed experts' stray keys, which it only logs."""
    from transformers.integrations.peft import PeftAdapterMixin

    stock = PeftAdapterMixin.load_adapter

    @functools.wraps(stock)
    def load_adapter(model: Any, *arguments: Any, **options: Any) -> Any:
        report: Any = stock(model, *arguments, **options)
        owners = tuple(f"{name}.".replace(".base_layer", "") for name, _ in _packed_layers(model))
        unexpected = getattr(report, "unexpected_keys", ())
        refuse_adapter_keys(key for key in unexpected if key.startswith(owners))
        if owners and getattr(report, "missing_keys", None):
            for adapter in model.peft_config:
                report.missing_keys -= skip_unsaved_experts(model, adapter, report.missing_keys)
        return report

    PeftAdapterMixin.load_adapter = load_adapter  # type: ignore[method-assign, assignment]


def dequantize_entries(state: dict[str, Any], wants_floats: Callable[[str], bool]) -> None:
    """Turns a state dict's packed matrices into floats, where the model has floats for them."""
    for name in [key.removesuffix(".label") for key in state if key.endswith(".weight.label")]:
        if wants_floats(name):
            format, _, shape = bytes(state.pop(f"{name}.label").tolist()).decode().partition(", ")
            codes, scales = state.pop(f"{name}.codes"), state.pop(f"{name}.scales")
            global_scale = state.pop(f"{name}.global_scale", None)
            packed = QuantizedTensor(format, codes, scales, json.loads(shape), global_scale)
            state[name] = dequantize(packed)


def _reading_packed_copies(load: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps peft's loader for adapters that store `modules_to_save` packed, or skipped experts."""

    @functools.wraps(load)
    def set_state(model: Any, state: dict[str, Any], *rest: Any, **more: Any) -> Any:
        copied = [f"{n}." for n, m in model.named_modules() if hasattr(m, "original_module")]
        dequantize_entries(state := dict(state), lambda name: name.startswith(tuple(copied)))
        report = load(model, state, *rest, **more)
        adapter = more.get("adapter_name", rest[0] if rest else "default")
        dropped = skip_unsaved_experts(model, adapter, report.missing_keys)
        report.missing_keys[:] = [key for key in report.missing_keys if key not in dropped]
        return report

    return set_state


def _is_stack(module: nn.Module) -> bool:
    return isinstance(module, TensorReads) and module.ndim == 3


def packed_targets(model: nn.Module, config: Any, skips_stacks: bool = False) -> dict[str, str]:
    """Maps each entry of target_parameters that names a packed weight to one such weight."""
    modules = model.named_modules(remove_duplicate=False)
    names = [
        name.replace(".base_layer", "")
        for name, module in modules
        if isinstance(module, TensorReads) and not (skips_stacks and _is_stack(module))
    ]
    return {
        target: name
        for target in getattr(config, "target_parameters", None) or ()
        for name in reversed(names)
        if f".{name}".endswith(f".{target}")
    }


def _unpacking_copies(update: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(update)
    def update_copy(self: Any, adapter_name: str, *rest: Any, **more: Any) -> None:
        update(self, adapter_name, *rest, **more)
        copies, is_active = self.modules_to_save, adapter_name in self.active_adapters
        for name, module in _packed_layers(copies[adapter_name], adapter_name):
            if isinstance(module, nn.Linear | nn.Embedding):
                copies.set_submodule(name, _unpacked(module).requires_grad_(is_active))

    return update_copy


def _packed_layers(root: nn.Module, prefix: str = "") -> list[tuple[str, nn.Module]]:
    return [
        (name, module)
        for name, module in root.named_modules(prefix=prefix)
        if any(isinstance(child, TensorReads) for child in module.children())
    ]


def _unpacked(layer: Any) -> nn.Module:
    """Returns an ordinary float layer that holds the packed layer's dequantized weight."""
    rows, columns = layer.weight.shape
    plain: Any
    with torch.device("meta"):
        if own_class(layer) is not type(layer):  # It is a subclass, with a forward of its own.
            plain = copy_as(layer, own_class(layer))
            del plain.weight
        elif isinstance(layer, nn.Embedding):
            plain = nn.Embedding(rows, columns, layer.padding_idx)
        else:
            plain = nn.Linear(columns, rows)
            plain.bias = layer.bias
    plain.weight = nn.Parameter(dequantize(layer.weight.tensor, layer.weight.dtype))
    return plain.train(layer.training)
