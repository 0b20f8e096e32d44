"""Every use of a private name in PyTorch. tests/test_private_names.py fails when one moves."""

import copy
import functools
import importlib
import sys
import types
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = ["tree_leaves", "tree_map_only"]

PYTREE_LOGGER = "torch.utils._pytree"
_HOOK_TABLES = [key for key in vars(nn.Module()) if "hook" in key and "state_dict" not in key]


def is_recording() -> bool:
    """Whether a dispatch mode, a functorch transform or the JIT tracer is watching operators."""
    return (
        torch._C._len_torch_dispatch_stack() > 0
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()  # torch.jit.is_tracing() is slower, and this runs on every call.
    )


def has_forward_gradients() -> bool:
    return forward_ad._current_level >= 0


# Whether a tensor is one of autograd's all-zero tensors, which have no memory.
is_zero_tensor = Tensor._is_zerotensor


def is_alias(one: Tensor, other: Tensor) -> bool:
    return torch._C._is_alias_of(one, other)  # type: ignore[attr-defined]


def address_of(tensor: Tensor) -> int:
    """The address of the first element. Unlike `data_ptr`, this leaves copy-on-write in place."""
    start: int = torch._C._data_address(tensor)  # type: ignore[attr-defined]
    return start + int(tensor.storage_offset()) * tensor.element_size()


def is_copy_on_write(tensor: Tensor) -> bool:
    return torch._C._is_cow_tensor(tensor)  # type: ignore[attr-defined]


def make_copy_on_write(tensor: Tensor) -> bool:
    """Flags the storage, if PyTorch allocated it. With no other owner, a write copies nothing."""
    try:
        torch._lazy_clone(tensor.detach())
    except RuntimeError:
        return False
    return True


def without_subclass_dispatch() -> Any:
    """A context in which tensor subclasses' `__torch_function__` is not called."""
    return torch._C.DisableTorchFunctionSubclass()


def wrapper_tensor(kind: type[Tensor], shape: Any, dtype: torch.dtype) -> Any:
    """Makes an instance without storage of a subclass that has `__torch_dispatch__`."""
    return Tensor._make_wrapper_subclass(kind, shape, dtype=dtype, device=torch.device("cpu"))


def is_in_place(op: Any) -> bool:
    return op._schema.is_mutable


def forward_hooks(module: nn.Module) -> list[Any]:
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def has_global_hooks() -> bool:
    registry = vars(nn.modules.module)
    return bool(registry["_global_forward_hooks"] or registry["_global_forward_pre_hooks"])


def share_hooks(module: nn.Module, original: nn.Module) -> None:
    """Shares the original's hook dicts with `module`, so that existing handles still work."""
    vars(module).update({key: vars(original)[key] for key in _HOOK_TABLES})


def registered_parameter(module: nn.Module, name: str) -> Any:
    """Returns the parameter even while an instance attribute of that name hides it."""
    return module._parameters[name]


def with_own_buffers(module: nn.Module, clone: bool = True) -> Any:
    """Returns a shallow copy with its own dict of buffers. `clone` also copies their tensors."""
    twin, buffers = copy.copy(module), module._buffers.items()
    twin._buffers = {name: b.clone() if clone and b is not None else b for name, b in buffers}
    return twin


def device_types(group: Any) -> list[str]:
    """The kinds of device that a process group can send from."""
    return [device.type for device in group._device_types]


def copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    torch._foreach_copy_(targets, sources)


def scaled_grouped_mm(*arguments: Any, **options: Any) -> Tensor:
    return torch._scaled_grouped_mm(*arguments, **options)


def children_of(module: nn.Module) -> dict[str, Any]:
    """Returns the module's own table of children, which is quicker than `named_children`."""
    return module._modules


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """Returns the module's own table of parameters, in the order of `named_parameters`."""
    return module._parameters


def saved_tensors(module: nn.Module) -> list[tuple[str, Tensor]]:
    """Returns the module's own parameters and persistent buffers."""
    held = [*module._parameters.items(), *module._buffers.items()]
    return [
        (n, t) for n, t in held if t is not None and n not in module._non_persistent_buffers_set
    ]


def postpone_dynamo() -> None:
    """Puts a stand-in in the compiler's place, in a process that will never compile.

    Decorators import it only to mark functions for it. Any other use still imports the real one.
    """
    name, inner = "torch._dynamo", "torch._dynamo._trace_wrapped_higher_order_op"
    if name in sys.modules:
        return
    stand_ins = {own: types.ModuleType(own) for own in (name, inner)}

    def restore() -> None:
        for own, stand_in in stand_ins.items():
            if sys.modules.get(own) is stand_in:
                del sys.modules[own]
        if vars(torch).get("_dynamo") is stand_ins[name]:
            del vars(torch)["_dynamo"]

    def real(module: str, attribute: str) -> Any:
        if attribute.startswith("__") and (module, attribute) != (name, "__path__"):
            raise AttributeError(attribute)
        restore()
        return getattr(importlib.import_module(module), attribute)

    def unmarked(function: Any = None, *_: Any, **__: Any) -> Any:
        return unmarked if function is None else function

    markers = ("allow_in_graph", "assume_constant_result", "disable")
    vars(stand_ins[name]).update(dict.fromkeys(markers, unmarked))
    vars(stand_ins[name])["__getattr__"] = functools.partial(real, name)
    mode = "TransformGetItemToIndex"
    vars(stand_ins[inner])[mode] = lambda: real(inner, mode)()
    vars(stand_ins[inner])["__getattr__"] = functools.partial(real, inner)
    sys.modules.update(stand_ins)
    vars(torch)["_dynamo"] = stand_ins[name]
