"""A view of a model for transformers to run, in which the MLPs and MoE blocks are Programs."""

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ...backends import backend_for
from ...backends import primitives as p
from ...tensor import QuantizedTensor
from ...torch_private import children_of, forward_hooks
from ..mixins import copy_as
from ..modules import PackedExperts
from ..towers import tower_names
from .builder import Builder, UnsupportedError
from .patches import has_hooks
from .probe import probe_block
from .program import Executor, Program
from .registry import binder_of
from .twin import StandIn


class _Routed(PackedExperts):
    """Is called with a block's expert ids, since routing is recorded by hooks on the experts."""

    def __init__(self) -> None:
        nn.Module.__init__(self)

    def forward(self, hidden_states: Tensor, *_: Any, **__: Any) -> Tensor:
        return hidden_states


class _BoundBlock(StandIn):
    """Runs a block's Program, without gradients."""

    def __init__(self, original: nn.Module, program: Program, outputs: int) -> None:
        super().__init__(original)
        self._program, self._outputs = program, outputs
        self.add_module("routed", nn.ModuleList(_Routed() for _ in program.routings))

    @functools.cached_property
    def _executor(self) -> Executor:
        return Executor(self._program)

    def forward(self, *arguments: Tensor, **options: Tensor) -> Any:
        (x,) = *arguments, *options.values()
        rows = x.detach().reshape(-1, x.shape[-1]).float().contiguous()
        zeros = rows.new_zeros(len(rows), dtype=torch.int64)
        step = p.Step(zeros, zeros, zeros, [], [], [(0, len(rows), 0)])
        records = any(map(forward_hooks, self.routed))
        y, routings = self._executor(step, [rows], records_routing=records)
        for routed, ids in zip(self.routed, routings, strict=records):
            routed(rows, ids)
        y = y.to(x.dtype).view(*x.shape[:-1], -1)
        # The rest of a tuple is the router's scores, which only training reads.
        return (y, *[None] * (self._outputs - 1)) if self._outputs else y


def view_of(model: Any, base: Any, b: Builder) -> tuple[Any, list[nn.Module]]:
    """Returns the view, and the blocks that it replaces. `base` is `model` without wrappers."""
    bound: list[nn.Module] = []
    # Without primitives of the device's own, a Program is no quicker than the block's forward.
    if not backend_for(b.device).PRIMITIVES:
        return model, bound
    if getattr(base.config.get_text_config(), "output_router_logits", False):
        return model, bound
    towers = set(map(dict(base.named_modules()).get, tower_names(base)))

    def bind_block(module: nn.Module) -> nn.Module | None:
        if module in towers:
            return module
        block = _bind_block(base, module, Builder(b.dtype, b.device))
        bound.extend([] if block is None else [module])
        return block

    return _replaced(model, bind_block), bound


def _replaced(module: Any, replacement: Callable[[nn.Module], nn.Module | None]) -> Any:
    """Copies only the modules on the way to those that have a replacement."""
    # A hook or an instance's own forward refers to the original, and would not see a copy.
    if module is None or not children_of(module) or has_hooks(module):
        return module
    if (block := replacement(module)) is not None:
        return block
    children = {name: _replaced(child, replacement) for name, child in children_of(module).items()}
    if all(children[name] is child for name, child in children_of(module).items()):
        return module
    copy = copy_as(module, type(module))
    children_of(copy).update(children)
    return copy


def _bind_block(model: Any, module: nn.Module, b: Builder) -> nn.Module | None:
    if not _may_be_block(type(module)) or any(map(has_hooks, module.modules())):
        return None
    try:
        output = b.require(module, b.input(next(_input_widths(model, module))))
    except UnsupportedError:
        return None
    operations = [operation for _, operation in b.instructions]
    is_packed = any(isinstance(field, QuantizedTensor) for op in operations for field in op)
    is_other = any(isinstance(op, p.Stateful) for op in operations)
    if not is_packed or is_other or isinstance(operations[-1], p.Route) or b.hides_routing():
        return None
    verdict = probe_block(model, b)
    return None if verdict.failure else _BoundBlock(module, b.program(output), verdict.outputs)


def _may_be_block(kind: Any) -> bool:
    """Whether this is a class of transformers whose forward and binding both take only x."""
    is_candidate = kind.__module__.startswith("transformers.") and _arity(kind.forward) == 2
    return is_candidate and (binder := binder_of(kind)) is not None and _arity(binder) == 3


@functools.cache
def _arity(function: Any) -> int:
    return len(inspect.signature(function).parameters)


def _input_widths(model: Any, block: nn.Module) -> Iterator[int]:
    yield from (layer.in_features for layer in block.modules() if isinstance(layer, nn.Linear))
    yield model.config.get_text_config().hidden_size
