"""Builder: what a family's functions call to turn modules into a Program.

`b(module, ...)` binds a child by its class. Whatever a function raises means that its module does
not bind. A stateless child then runs its own forward, and any other takes its parent with it.
"""

import functools
import inspect
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...backends import primitives as p
from ...backends.primitives import Value
from ...tensor import QuantizedTensor
from ...torch_private import children_of, saved_tensors
from ..distributed import DistributedExperts
from ..experts import is_experts
from ..host_experts import HostExperts
from ..mixins import own_class
from ..modules import PackedExperts, PackedWeight
from ..transfers import round_trip
from .derived import derive
from .patches import Code, code_of
from .program import Program, StateKind
from .registry import Binder, binder_of
from .rope import RopeTable

_CACHE_ARGUMENTS = {"cache", "cache_params", "past_key_values"}


class UnsupportedError(Exception):
    """A module does not bind. The message is the reason, which `summary` shows after "because"."""

    def __init__(self, reason: str, module: nn.Module | None = None) -> None:
        super().__init__(reason)
        self.module = module  # The innermost module that it is about.


class Span(NamedTuple):
    """The instructions that a module was bound to."""

    module: nn.Module
    first: int
    end: int
    x: Value | None  # Its input, if it has only one and is not a router.
    size: int | None


class Builder:
    def __init__(
        self,
        dtype: torch.dtype,
        device: torch.device,
        cache_format: str | None = None,
        refused: Mapping[nn.Module, str] | None = None,
    ) -> None:
        """`refused` has modules that must not be bound, each with the reason."""
        self.dtype, self.device, self.cache_format = dtype, device, cache_format
        self.instructions: list[p.Instruction] = []
        self.structure: list[tuple[Hashable, ...]] = []  # Each operation, without its weights.
        self.spans: list[Span] = []  # Children come before their parents.
        self.own_forwards: list[tuple[nn.Module, str]] = []  # Each has the reason.
        self.expert_modules: list[nn.Module] = []
        self._refused = refused or {}
        self._inputs: list[Value] = []
        self._ropes: dict[Hashable, tuple[Value, RopeTable]] = {}
        self._kinds: list[StateKind] = []
        self._pools = 0
        self._used: set[int] = set()  # Float weights by address, so that a view counts.
        self._seen: set[nn.Module] = set()
        self._codes: dict[type, Code] = {}
        self._binders: dict[type, Binder | None] = {}

    def __call__(self, module: Any, *arguments: Any, **options: Any) -> Any:
        """Binds a child. One that takes only x, or is an embedding, may run its own forward.

        With `size`, such a child applies to each run of that many columns, as a norm of heads does.
        """
        lists: list[list[Any]] = [self.instructions, self.structure, self.spans, self.own_forwards]
        lengths = list(map(len, lists))
        try:
            return self.require(module, *arguments, **options)
        except UnsupportedError as error:
            if len(arguments) != 1 or options.keys() - {"size"} or not _is_stateless(module):
                raise
            for made, length in zip(lists, lengths, strict=True):
                del made[length:]
            (x,), size = arguments, options.get("size")
            shape = (1, x.width // size, size) if size else (1, x.width)
            width = _output_width(module) or x.width

            # Each row is a sequence of its own, so that no sequence can affect another.
            def forward(rows: Tensor, dtype: torch.dtype = self.dtype) -> Tensor:
                y = module(rows.to(dtype, copy=True).view(len(rows), *shape))
                return (y[0] if isinstance(y, tuple) else y).reshape(len(rows), width)

            return self.call(module, error, forward, width, x)

    def require(
        self, module: Any, *arguments: Any, binder: Binder | None = None, **options: Any
    ) -> Any:
        """Binds a child that cannot run its own forward, such as a router."""
        first = len(self.instructions)
        try:
            self.check(module)
            if not (binder := self._binder(module) or binder):
                raise UnsupportedError(f"nothing binds {own_class(module).__name__}")
            result = binder(self, module, *arguments, **options)
            self._check_use(module)
        except UnsupportedError as error:
            error.module = module if error.module is None else error.module
            raise
        except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
            raise UnsupportedError(f"it is not as its binding expects: {error}", module) from error
        self._seen.add(module)
        end = len(self.instructions)
        is_router = end > first and type(self.instructions[-1][1]) is p.Route
        x = arguments[0] if len(arguments) == 1 and not is_router else None
        self.spans.append(Span(module, first, end, x, options.get("size")))
        return result

    def _binder(self, module: nn.Module) -> Binder | None:
        """An unknown class costs the import of every family's file of transformers."""
        if (kind := type(module)) not in self._binders:
            # A packed subclass of nn.Embedding keeps its own forward.
            own = own_class(module) if isinstance(module, nn.Embedding) else kind
            self._binders[kind] = binder_of(own)
        return self._binders[kind]

    def check(self, module: nn.Module) -> None:
        """Raises if the module has patches. Hooks are found before a Builder is made."""
        if (kind := type(module)) not in self._codes:
            self._codes[kind] = code_of(kind)
        code = self._codes[kind]
        patch = code.patch
        if code.methods and not code.methods.isdisjoint(vars(module)):
            patch = f"its {min(code.methods & vars(module).keys())} is replaced"
        if reason := patch or self._refused.get(module):
            raise UnsupportedError(reason, module)

    def _check_use(self, module: nn.Module, path: str = "") -> None:
        for name, tensor in saved_tensors(module):
            if tensor.data_ptr() not in self._used:
                raise UnsupportedError(f"its binding ignores {path}{name}")
        for name, child in children_of(module).items():
            if child is None or child in self._seen:
                continue
            if not isinstance(child, PackedWeight):
                self.check(child)
                self._check_use(child, f"{path}{name}.")
            elif id(child.tensor) not in self._used:
                raise UnsupportedError(f"its binding ignores {path}{name}")

    def ignore(self, *parts: nn.Module | Tensor) -> None:
        """Accounts for modules or parameters that the forward pass does not use on text either."""
        for part in parts:
            if isinstance(part, Tensor):
                self._used.add(part.data_ptr())
            else:
                self._seen.add(part)

    def emit(self, operation: p.Operation, width: int | None = None) -> Value:
        """Appends an operation. Its weights may be parameters, views of them, or packed weights."""
        fields: list[Any] = list(operation)
        kind: Any = type(operation)
        structure: list[Hashable] = [kind, *fields]
        for index in _float_fields(kind):
            if not isinstance(field := fields[index], int | float):
                name = operation._fields[index]
                raise UnsupportedError(f"a {type(field).__name__} stands for a number ({name})")
            fields[index] = float(field)
        for index, field in enumerate(fields):
            if type(field) not in _CONSTANTS and isinstance(field, _WEIGHTS):
                fields[index] = weight = self._weight(field)
                structure[index + 1] = weight.shape
        if isinstance(operation, p.Call):
            structure[1:] = operation.inputs
        operation = kind._make(fields)
        value = Value(len(self._inputs) + len(self.instructions), width or _width(operation))
        self.instructions.append((value, operation))
        self.structure.append(tuple(structure))
        return value

    def _weight(self, weight: Any) -> Any:
        weight = weight.tensor if isinstance(weight, PackedWeight) else weight
        if weight.device != self.device:
            raise UnsupportedError("its weights are on several devices")
        if isinstance(weight, QuantizedTensor):
            self._used.add(id(weight))
            return weight
        if type(weight) not in (Tensor, nn.Parameter) or not weight.is_floating_point():
            raise UnsupportedError(f"one of its weights is a {type(weight).__name__}")
        self._used.add(weight.data_ptr())
        return weight.detach().contiguous()

    def derived(self, function: Callable[..., Any], *sources: Any) -> Any:
        """Returns function(*sources), cached. The first source is a weight, and others may be."""
        for source in sources:
            if isinstance(source, _WEIGHTS):
                self._weight(source)
        return derive(function, sources)

    def call(
        self,
        module: nn.Module,
        reason: UnsupportedError | str,
        function: Callable[..., Tensor],
        width: int,
        *inputs: Value,
    ) -> Value:
        """Appends a function that runs a module's own forward."""
        self._seen.add(module)
        self.own_forwards.append((module, str(reason)))
        return self.emit(p.Call(inputs, function), width)

    def embed(self, module: Any) -> Value:
        """Binds an embedding of the step's token ids."""
        first = len(self.instructions)
        try:
            return self.require(module)
        except UnsupportedError as error:
            del self.instructions[first:], self.structure[first:]
            count, width = module.weight.shape
            ids = self.emit(p.Embed(_identity_table(count, self.device)))
            return self.call(module, error, lambda rows: module(rows.long())[:, 0], width, ids)

    def experts(self, module: Any, x: Value, routing: Value) -> Value:
        """Binds a module of experts, which takes x, the ids and the weights of a Route."""
        self.expert_modules.append(module)
        try:
            return self.require(module, x, routing)
        except UnsupportedError as error:
            run, dtype, reason = module, self.dtype, str(error)
            is_stock = not code_of(type(module)).patch
            if is_stock and isinstance(module, PackedExperts):
                # Our own modules can keep float32 where `Moe` does.
                dtype = torch.float32 if module.activation_format else dtype
                if isinstance(module, DistributedExperts):
                    run, reason = (
                        module.forward_float32,
                        "its experts are spread over ranks",
                    )
                else:
                    run = functools.partial(module.run, out_dtype=torch.float32)
                    is_host = isinstance(module, HostExperts)
                    reason = f"its experts are {'on the CPU' if is_host else 'grouped matmuls'}"
            elif is_stock and is_experts(module):
                reason = "it is not packed"
            weight_dtype = dtype if run is module else torch.float32

            def forward(rows: Tensor, routes: Tensor) -> Tensor:
                ids, weights = routes.chunk(2, -1)
                return run(rows.to(dtype), ids.long(), weights.to(weight_dtype).contiguous())

            if is_stock and isinstance(module, HostExperts) and self.device.type != "cpu":
                # The casts run on the host, where they cost less than a launch each.
                remote = functools.partial(round_trip, forward)
                return self.call(module, reason, remote, x.width, x, routing)
            return self.call(module, reason, forward, x.width, x, routing)

    def input(self, width: int) -> Value:
        if self.instructions:
            raise UnsupportedError("its binding asks for an input after its first operation")
        self._inputs.append(Value(len(self._inputs), width))
        return self._inputs[-1]

    def rope(self, rotary: Any, layer_type: str | None = None, is_doubled: bool = True) -> Value:
        """Returns cos_sin. Each is first asked for before any operation, since it is an input.

        Most rotary modules return every frequency twice, once for each half of a head.
        """
        if (key := (rotary, layer_type)) not in self._ropes:
            self.check(rotary)
            self._seen.add(rotary)
            table = RopeTable(rotary, layer_type, is_doubled, self.device)
            if not table.is_regular:
                raise UnsupportedError("its RoPE depends on the length in a way of its own")
            self._ropes[key] = self.input(table.width), table
        return self._ropes[key][0]

    def state(self, is_recurrent: bool = True, window: int | None = None) -> tuple[int, int]:
        """Allocates a pool, and returns the `pool` and `table` of a stateful operation."""
        if (kind := StateKind(is_recurrent, window)) not in self._kinds:
            self._kinds.append(kind)
        self._pools += 1
        return self._pools - 1, self._kinds.index(kind)

    def attention(
        self,
        q: Value,
        k: Value,
        v: Value | None,
        head_dim: int,
        scale: float,
        window: int | None = None,
        sinks: Tensor | None = None,
        value_dim: int | None = None,
    ) -> Value:
        """Appends attention with a KV cache of its own. Latent attention has `value_dim`, not v."""
        if window is not None and window < 1:
            raise UnsupportedError(f"its sliding window is {window}")
        heads = k.width // head_dim
        sizes = heads, head_dim, (value_dim or head_dim) if v is None else v.width // heads
        cache = self.dtype, self.cache_format
        state = self.state(is_recurrent=False, window=window)
        return self.emit(p.Attention(q, k, v, *state, *sizes, scale, *cache, window, sinks, not v))

    def shared_attention(self, q: Value, earlier: Value, scale: float) -> Value:
        """Appends attention over the KV cache of the attention whose result is `earlier`."""
        operation: Any = self.operation(earlier)
        return self.emit(operation._replace(q=q, k=None, v=None, scale=scale, sinks=None))

    def hides_routing(self) -> bool:
        """Whether a module that runs its own forward chooses experts, which no Route then shows."""
        wholes = {module for module, _ in self.own_forwards}.difference(self.expert_modules)
        parts = (part for module in wholes for part in module.modules())
        return any(isinstance(part, PackedExperts) or is_experts(part) for part in parts)

    def operation(self, value: Value) -> p.Operation:
        return self.instructions[value.number - len(self._inputs)][1]

    def program(self, output: Value) -> Program:
        routings = [value for value, op in self.instructions if isinstance(op, p.Route)]
        tables = [table for _, table in self._ropes.values()]

        def regime(length: int) -> int:
            return max((table.regime(length) for table in tables), default=1)

        parts = self.instructions, self._inputs, output, routings, self.device, self._kinds
        return Program(*parts, list(tables), regime)


_WEIGHTS = (Tensor, QuantizedTensor, PackedWeight)
_CONSTANTS = {Value, int, float, bool, str, type(None), torch.dtype}  # These skip slower checks.


@functools.cache
def _float_fields(kind: type) -> list[int]:
    return [i for i, hint in enumerate(inspect.get_annotations(kind).values()) if hint is float]


def _width(op: Any) -> int:
    match op:
        case p.Linear():
            return op.weight.shape[:-1].numel()
        case p.Attention():
            return op.q.width // op.head_dim * op.value_dim
        case p.Route():
            return 2 * op.top_k
        case p.Embed():
            return op.table.shape[1]
        case p.Columns():
            return op.length * op.groups
        case p.Join():
            return op.x.width + op.y.width
        case p.GatedDelta():
            return op.v.width
    return op.x.width


def _is_stateless(module: Any) -> bool:
    return isinstance(module, nn.Module) and not _takes_cache(type(module).forward)


@functools.cache
def _takes_cache(forward: Callable[..., Any]) -> bool:
    return not _CACHE_ARGUMENTS.isdisjoint(inspect.signature(forward).parameters)


def _output_width(module: nn.Module) -> int | None:
    """Returns the width of a linear layer, of a wrapper around one, or of a sequence of them."""
    if isinstance(module, nn.Sequential):
        return next(filter(None, map(_output_width, reversed(module))), None)
    return getattr(module, "out_features", None)


@functools.lru_cache(maxsize=4)
def _identity_table(count: int, device: torch.device) -> Tensor:
    """Embedding with this gives the token ids themselves, which float32 holds exactly."""
    return torch.arange(count, dtype=torch.float32, device=device)[:, None]
