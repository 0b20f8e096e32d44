"""peft's plain LoRA, and its trainable copies of modules. Other adapters run their own forward."""

from typing import Any

from ....backends import primitives as p
from ....backends.primitives import Value
from ..builder import Builder, UnsupportedError
from ..registry import binder_of, binds


def terms(b: Builder, m: Any) -> tuple[Any, list[tuple[Any, Any, float]]]:
    """Returns a linear layer's base, and (A, B, scaling) for each adapter that is added to it."""
    if binder_of(type(m)) is not linear:
        return m, []
    if m.disable_adapters and m.merged:
        raise UnsupportedError("its next forward pass unmerges an adapter")
    is_off = m.disable_adapters or m.merged
    active = [] if is_off else [name for name in m.active_adapters if name in m.lora_A]
    if any(name in m.lora_variant for name in active):
        raise UnsupportedError("its adapter is not plain LoRA")
    for name in m.lora_A.keys() - active:
        tables = (getattr(m, table, {}) for table in m.adapter_layer_names)
        b.ignore(*(table[name] for table in tables if name in table))
    return m.base_layer, [(m.lora_A[name], m.lora_B[name], m.scaling[name]) for name in active]


@binds("peft.tuners.lora.layer.Linear")
def linear(b: Builder, m: Any, x: Value) -> Value:
    base, adapters = terms(b, m)
    y = b(base, x)
    for first, second, scaling in adapters:
        y = b.emit(p.Add(y, b(second, b(first, x)), scaling))
    return y


@binds("microscale.models.expert_lora.ParamWrapper")
def experts(b: Builder, m: Any, x: Value, routing: Value) -> Value:
    if m.terms():
        raise UnsupportedError("its experts have an adapter")
    b.ignore(m.lora_A, m.lora_B)
    return b.require(m.base_layer, x, routing)


@binds("peft.utils.other.ModulesToSaveWrapper")
def trainable_copy(b: Builder, m: Any, *arguments: Any, **options: Any) -> Any:
    active = [] if m.disable_adapters else m.active_adapters
    has_copy = active and all(name in m.modules_to_save for name in active)
    chosen = m.modules_to_save[active[0]] if has_copy else m.original_module
    result = b.require(chosen, *arguments, **options)
    b.ignore(m.original_module, m.modules_to_save)
    return result
