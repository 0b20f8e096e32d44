"""Runs a checkpoint in float32 one layer at a time, so that it need not fit in memory."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ..checkpoints import (
    AnyTensor,
    Checkpoint,
    assign,
    compute_buffers,
    dequantize_parameter,
    parameters_of,
    with_new_skeleton,
)
from ..torch_private import tree_leaves

# Enough rows for each expert to multiply well, and few enough to stay small.
BATCH_TOKENS = 4096


class Layerwise:
    """Hidden states are [windows, length, width]. What lies outside the layers stays loaded."""

    def __init__(self, source: Checkpoint, length: int, device: torch.device | str) -> None:
        self.source, self.device, self._length = (
            with_new_skeleton(source, torch.float32),
            device,
            length,
        )
        self.model = self.source.skeleton.eval().requires_grad_(False)
        self._slots = parameters_of(self.model)
        self._prefix, self.layers = _find_layers(self.model, source.name)
        compute_buffers(self.model, device)
        self._load(name for name in self._slots if self.layer_of(name) is None)

        calls = [self._calls(torch.full((1, length), token, device=device)) for token in (0, 1)]
        self._arguments = [(arguments[1:], options) for arguments, options in calls[0]]
        others = [tree_leaves([(a[1:], o) for a, o in found]) for found in calls]
        pairs = [(a, b) for a, b in zip(*others, strict=True) if isinstance(a, Tensor)]
        if len(calls[0]) != len(self.layers) or not all(torch.equal(a, b) for a, b in pairs):
            raise ValueError(_cannot_walk(source.name))

    def layer_of(self, name: str) -> int | None:
        inside = name.startswith(f"{self._prefix}.")
        return int(name[len(self._prefix) + 1 :].partition(".")[0]) if inside else None

    def batches(self, windows: int) -> list[slice]:
        step = max(BATCH_TOKENS // self._length, 1)
        return [slice(first, first + step) for first in range(0, windows, step)]

    def set(self, name: str, values: AnyTensor) -> None:
        """Packed values are expanded."""
        if not isinstance(values, Tensor):
            values = dequantize_parameter(self.source, name, values, torch.float32)
        slot, names = self._slots[name]
        assign(self.model, names, slot, values.to(self.device, slot.dtype).contiguous())

    def _load(self, names: Iterable[str]) -> None:
        for name in names:
            self.set(name, self.source.tensors[name].read())

    @contextlib.contextmanager
    def layer(self, index: int) -> Iterator[Callable[[Tensor], Tensor]]:
        """Loads one layer, and gives the function that it computes."""
        names = [name for name in self._slots if self.layer_of(name) == index]
        arguments, options = self._arguments[index]

        def run(hidden: Tensor) -> Tensor:
            result = self.layers[index](hidden, *arguments, **options)
            if not isinstance(result, Tensor):
                raise ValueError(_cannot_walk(self.source.name))
            return result

        self._load(names)
        try:
            yield run
        finally:
            for name in names:
                assign(self.model, self._slots[name][1], self._slots[name][0], self._slots[name][0])

    def advance(self, run: Callable[[Tensor], Tensor], hidden: Tensor) -> None:
        """In place."""
        for batch in self.batches(len(hidden)):
            hidden[batch] = run(hidden[batch])

    def embed(self, ids: Tensor) -> Tensor:
        """The first layer's input."""
        return torch.cat(
            [self._calls(ids[b].to(self.device))[0][0][0] for b in self.batches(len(ids))]
        )

    def logits(self, hidden: Tensor) -> Tensor:
        """From the last layer's output."""
        ids = hidden.new_zeros(hidden.shape[:2], dtype=torch.long)
        with self._skipping_layers(lambda *arguments, **options: hidden):
            logits: Tensor = self.model(input_ids=ids, use_cache=False).logits
        return logits

    def _calls(self, ids: Tensor) -> list[tuple[tuple[Any, ...], dict[str, Any]]]:
        """What the model passes to each of its layers, such as masks and rotations."""
        calls = []

        def record(*arguments: Any, **options: Any) -> Tensor:
            if not arguments:
                arguments = (options.pop("hidden_states"),)
            calls.append((arguments, options))
            return arguments[0]

        with self._skipping_layers(record):
            try:
                self.model.base_model(input_ids=ids, use_cache=False)
            except (RuntimeError, ValueError, LookupError, TypeError) as error:
                raise ValueError(_cannot_walk(self.source.name)) from error
        return calls

    @contextlib.contextmanager
    def _skipping_layers(self, stand_in: Callable[..., Tensor]) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for layer in self.layers:
                stack.enter_context(replacing_forward(layer, stand_in))
            yield


@contextlib.contextmanager
def replacing_forward(module: nn.Module, stand_in: Callable[..., Any]) -> Iterator[None]:
    vars(module)["forward"] = stand_in
    try:
        yield
    finally:
        del vars(module)["forward"]


def layer_prefix(source: Checkpoint) -> str:
    """What the names of the weights inside the layers start with."""
    return _find_layers(source.skeleton, source.name)[0] + "."


def _cannot_walk(name: str) -> str:
    return f"{name} is not a plain stack of layers, so microscale cannot run it one at a time"


def _find_layers(model: Any, source: str) -> tuple[str, nn.ModuleList]:
    count = getattr(model.config.get_text_config(), "num_hidden_layers", None)
    for name, module in model.named_modules():
        if isinstance(module, nn.ModuleList) and len(module) == count:
            return name, module
    raise ValueError(_cannot_walk(source))
