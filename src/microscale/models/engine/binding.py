"""bind: a model as a Program, or else as transformers runs it, and which of the two it is."""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import Tensor, nn

from ...arguments import FLOAT_DTYPES
from ...backends import backend_for
from ...backends import primitives as p
from ...torch_private import has_global_hooks
from ..towers import in_tower, tower_names
from .builder import Builder, UnsupportedError
from .families.common import causal_lm
from .patches import code_of, has_hooks
from .probe import probe_model
from .program import Program
from .view import view_of


class Binding(NamedTuple):
    program: Program | None  # None means that transformers runs `model`.
    model: Any  # The model, or a view of it in which the blocks that bind are Programs.
    description: str  # The last line of `summary`, after "decoder: ".


def bind(model: Any, kv_cache_format: str | None = None, records_routing: bool = False) -> Binding:
    """Reads the model as it is now. With `records_routing`, a Program has every layer's routing."""
    try:
        base, weight = _unwrapped(model)
    except UnsupportedError as error:
        return Binding(None, model, f"transformers, because {error}")
    refused: dict[nn.Module, str] = {}
    try:
        while True:
            b = Builder(weight.dtype, weight.device, kv_cache_format, refused)
            _refuse_hooks(base)
            program = b.program(b.require(base, binder=causal_lm))
            if records_routing and b.hides_routing():
                raise UnsupportedError("routing is recorded in a block that runs its own forward")
            failure, culprit, _ = probe_model(base, b)
            if failure is None:
                return Binding(program, model, _describe(base, b))
            blamed: dict[Any, str] = {
                module: failure for module in base.modules() if type(module) is culprit
            }
            if blamed.keys() <= refused.keys():
                raise UnsupportedError(failure)
            refused |= blamed
    except UnsupportedError as error:
        place = "" if error.module in (None, base) else f" (in {_names(base, [error.module])})"
        view, blocks = view_of(model, base, b)
        bound = f"; {_kernels(b)} runs {_names(base, blocks)}" if blocks else ""
        return Binding(None, view, f"transformers, because {error}{place}{bound}")


def _refuse_hooks(model: nn.Module) -> None:
    """A hook expects [batch, tokens, width], and a Program's rows are not even in one sequence."""
    hooked = [(name, module) for name, module in model.named_modules() if has_hooks(module)]
    towers = tower_names(model) if hooked else []
    for name, module in hooked:
        if not in_tower(name, towers):
            raise UnsupportedError("hooks are attached", module)


def _unwrapped(model: Any) -> tuple[Any, Any]:
    """Returns the model inside peft's wrappers, and the weight that gives its dtype and device."""
    if has_global_hooks():
        raise UnsupportedError("hooks are attached")
    if type(model).__module__.startswith("peft.") and hasattr(model, "get_base_model"):
        # Other kinds of adapter, and activated LoRA, also do work in the wrapper's forward.
        for config in model.peft_config.values():
            if config.peft_type != "LORA" or getattr(config, "alora_invocation_tokens", None):
                raise UnsupportedError("it has an adapter that is not LoRA")
        for wrapper in (model, model.base_model):
            if (
                patch := "hooks are attached"
                if has_hooks(wrapper)
                else code_of(type(wrapper)).patch
            ):
                raise UnsupportedError(patch)
        model = model.get_base_model()
    try:
        weight = model.get_input_embeddings().weight
    except (AttributeError, NotImplementedError):
        weight = None
    # Another wrapper, such as torch.compile's, passes on attributes but has a forward of its own.
    if weight is None or not hasattr(type(model), "get_decoder"):
        raise UnsupportedError(f"it is a {type(model).__name__}")
    if weight.dtype not in FLOAT_DTYPES or weight.device.type == "meta":
        raise UnsupportedError(f"its embedding is {weight.dtype} on {weight.device}")
    return model, weight


def _describe(model: Any, b: Builder) -> str:
    """Says "native" only if the device's own primitives run everything but float embeddings."""
    own, notes = backend_for(b.device).PRIMITIVES, []
    slow = [
        index
        for index, (_, op) in enumerate(b.instructions)
        if own and not isinstance(op, p.Call) and not own.supports(op)
        if not (isinstance(op, p.Embed) and isinstance(op.table, Tensor))
    ]
    if slow:
        owners: dict[int, nn.Module] = {}
        for module, first, end, *_ in b.spans:
            for index in range(first, end):
                owners.setdefault(index, module)
        notes.append(f"{_kernels(b)} does not run {_names(model, map(owners.get, slow), 1)}")
    reasons: dict[str, list[nn.Module]] = {}
    for module, reason in b.own_forwards:
        reasons.setdefault(reason, []).append(module)
    for reason, modules in reasons.items():
        notes.append(f"{_names(model, modules)} runs its own forward, because {reason}")
    return "; ".join(["lean, native" if own and not notes else "lean, in PyTorch", *notes])


def _kernels(b: Builder) -> str:
    return "the CPU core" if b.device.type == "cpu" else "the GPU backend"


def _names(model: nn.Module, modules: Iterable[Any], parts: int = 0) -> str:
    """Lists modules by the last `parts` of their paths, with * for several layers."""
    paths = {module: path for path, module in model.named_modules()}
    groups: dict[str, list[str]] = {}
    for module in modules:
        path = ".".join(paths.get(module, "").split(".")[-parts:]).removeprefix("model.")
        groups.setdefault(re.sub(r"\.\d+(?=\.|$)", ".*", path), []).append(path)
    return ", ".join(pattern if len(own) > 1 else own[0] for pattern, own in groups.items())
