"""Reads the code of a module: its hooks, its monkey patches, and what its forward consists of."""

import contextlib
import dis
import functools
import inspect
import types
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

from torch import nn

from ...torch_private import forward_hooks
from ...transformers_private import attention_implementation
from .. import towers

_LIBRARIES = ("torch.", "transformers.", "kernels.", "peft.", "microscale.")
_MODELS = "transformers.models."
# These leave hooks that change no value. They record hidden states or routing, refuse images, or
# ask for the embeddings' gradient, as gradient checkpointing does.
_OBSERVERS = (
    "transformers.utils.",
    "microscale.models.routed_experts",
    towers.__name__,
    "transformers.modeling_utils.PreTrainedModel.enable_input_require_grads.",
)


class Code(NamedTuple):
    """A class's forward, with the methods and the functions of its file that it calls."""

    patch: str | None  # How it differs from the library's own, if it does.
    functions: tuple[Any, ...]
    methods: set[str]  # Those that forward calls, which an instance's attribute could hide.
    lookups: list[tuple[Mapping[str, Any], str, Any]]  # (namespace, name, what it held)


_codes: dict[type, Code] = {}


def has_hooks(module: nn.Module) -> bool:
    # A text model with towers attached has a `forward` of ours, which passes text straight on.
    forward = vars(module).get("forward")
    is_replaced = forward is not None and type(forward).__module__ != towers.__name__
    if is_replaced and _without_trainers(forward) != types.MethodType(type(module).forward, module):
        return True
    hooks = forward_hooks(module)
    return bool(hooks) and not all(map(_only_observes, hooks))


def _without_trainers(forward: Any) -> Any:
    """Removes the wrappers that a trainer leaves on a model. Any that is not known stays.

    TRL's passes every call on unless it asks for the fused loss. accelerate's only autocasts, which
    decoding in the model's own dtype can do without.
    """
    with contextlib.suppress(AttributeError, KeyError):
        function = forward.__func__
        match function.__code__.co_qualname:
            case "add_fused_lm_head.<locals>._fused_forward":
                inner = inspect.getclosurevars(function).nonlocals["original_forward"]
                return _without_trainers(inner)
            case "convert_outputs_to_fp32.<locals>.forward":
                inner = function.__wrapped__.model_forward.__wrapped__
                return _without_trainers(types.MethodType(inner, forward.__self__))
    return forward


def _only_observes(hook: object) -> bool:
    name = f"{getattr(hook, '__module__', '')}.{getattr(hook, '__qualname__', '')}"
    return name.startswith(_OBSERVERS)


def code_of(kind: type) -> Code:
    """Reads the class again only if one of the names that it depends on has been assigned."""
    code = _codes.get(kind)
    if code is None or any(space.get(name) is not held for space, name, held in code.lookups):
        code = _codes[kind] = _read(kind)
    return code


def _read(kind: type) -> Code:
    lookups: list[tuple[Mapping[str, Any], str, Any]] = []
    functions: list[Any] = []
    patches: list[str] = []
    methods: set[str] = set()

    def look_up(space: Mapping[str, Any], name: str) -> Any:
        lookups.append((space, name, space.get(name)))
        return space.get(name)

    def visit(label: str, found: Any, file: str) -> None:
        found = getattr(found, "fget", None) or getattr(found, "__func__", found)
        if not file.startswith(_LIBRARIES):
            patches.append(f"it is a {kind.__name__}")
        elif not _is_stock(found, file):
            patches.append(f"{label} is replaced")
        elif file.startswith(_MODELS) and (function := _unwrapped(found)) not in functions:
            functions.append(function)
            for name in _names(function.__code__):
                visit_helper(function.__globals__, name)
                visit_method(name)

    def visit_helper(space: dict[str, Any], name: str) -> None:
        if callable(space.get(name)) and not isinstance(space[name], type):
            helper = look_up(space, name)
            home = str(getattr(helper, "__module__", ""))
            is_shared = home.startswith(_LIBRARIES) and not home.startswith(_MODELS)
            is_shared &= getattr(helper, "__name__", name) == name
            if not (is_shared and inspect.isbuiltin(helper)):
                visit(name, helper, home if is_shared else space["__name__"])

    def visit_method(name: str, is_entry: bool = False) -> None:
        owners = [base for base in kind.__mro__ if name in vars(base)]
        found = vars(owners[0])[name] if owners else None
        is_code = isinstance(found, types.FunctionType | property | staticmethod | classmethod)
        if is_entry or (is_code and owners[0].__module__.startswith(_MODELS)):
            methods.update([] if name in ("forward", "__call__") else [name])
            for base in kind.__mro__:  # A method may call those that it overrides.
                if look_up(vars(base), name) is not None:
                    visit(f"{kind.__name__}.{name}", vars(base)[name], base.__module__)
        elif is_code and not owners[0].__module__.startswith(_LIBRARIES):
            patches.append(f"it is a {kind.__name__}")

    visit_method("forward", is_entry=True)
    visit_method("__call__", is_entry=True)
    return Code(next(iter(patches), None), tuple(functions), methods, lookups)


def _unwrapped(function: Any) -> Any:
    return inspect.unwrap(_inside_module(function))


def _inside_module(function: Any) -> Any:
    """The `kernels` package wraps some functions as modules, whose forward closes over them."""
    if not isinstance(function, nn.Module):
        return function
    enclosed = inspect.getclosurevars(type(function).forward).nonlocals.values()
    return next(filter(inspect.isfunction, enclosed), None)


def _names(code: types.CodeType) -> list[str]:
    inner = [const for const in code.co_consts if isinstance(const, types.CodeType)]
    return [*code.co_names, *(name for const in inner for name in _names(const))]


@functools.cache
def fingerprint(functions: tuple[Any, ...]) -> Hashable:
    """Is equal for copies of the same code, whatever their docstrings and annotations."""
    return tuple(
        (_instructions(f.__code__), repr((f.__defaults__, f.__kwdefaults__))) for f in functions
    )


def _instructions(code: types.CodeType) -> Hashable:
    steps = [
        (i.opname, _instructions(i.argval) if inspect.iscode(i.argval) else repr(i.argval))
        if i.opname != "KW_NAMES"  # Python 3.11 does not look up this one's constant.
        else (i.opname, code.co_consts[i.arg or 0])
        for i in dis.get_instructions(code)
    ]
    return code.co_varnames[: code.co_argcount], tuple(steps)


def find_custom_attention(config: Any) -> str | None:
    from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    name = attention_implementation(config)
    for registry in (ALL_ATTENTION_FUNCTIONS, ALL_MASK_ATTENTION_FUNCTIONS):
        if name in registry and not _is_stock(registry[name], "transformers."):
            return f"its attention is a custom {name!r}"
    return None


def _is_stock(function: Any, file: str) -> bool:
    """Whether `file` defines the function, and only the libraries' own decorators wrap it."""
    function = _inside_module(function)
    # functools.wraps copies a function's __module__, but not its globals.
    source = str(getattr(function, "__globals__", {}).get("__name__"))
    if hasattr(function, "__wrapped__"):
        return source.startswith(_LIBRARIES) and _is_stock(function.__wrapped__, file)
    return source.startswith(file)
