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
    load_weights,
    parameters_of,
    with_new_skeleton,
)
from ..torch_private import tree_leaves

# A batch this large gives each expert enough rows for an efficient GEMM, yet small activations.
BATCH_TOKENS = 4096


class Layerwise:
    """Loads and runs one decoder layer at a time. Weights outside those layers stay loaded."""

    def __init__(self, source: Checkpoint, length: int, device: torch.device | str) -> None:
        self.source = with_new_skeleton(source, torch.float32)
        self.device, self._length = device, length
        self.model = self.source.skeleton.eval().requires_grad_(False)
        self._slots = parameters_of(self.model)
        self._prefix, self.layers = _find_layers(self.model, source.name)
        compute_buffers(self.model, device)
        self._load(None)

        # Masks, RoPE and other layer arguments are recorded once, so must not depend on the tokens.
        calls = [self._calls(torch.full((1, length), token, device=device)) for token in (0, 1)]
        self._arguments = [(arguments[1:], options) for arguments, options in calls[0]]
        others = [tree_leaves([(a[1:], o) for a, o in found]) for found in calls]
        pairs = [(a, b) for a, b in zip(*others, strict=True) if isinstance(a, Tensor)]
        if len(calls[0]) != len(self.layers) or not all(torch.equal(a, b) for a, b in pairs):
            raise ValueError(_not_a_stack(source.name))

    def layer_of(self, name: str) -> int | None:
        inside = name.startswith(f"{self._prefix}.")
        return int(name[len(self._prefix) + 1 :].partition(".")[0]) if inside else None

    def batches(self, windows: int) -> list[slice]:
        step = max(BATCH_TOKENS // self._length, 1)
        return [slice(first, first + step) for first in range(0, windows, step)]

    def set(self, name: str, values: AnyTensor) -> None:
        """Assigns a parameter, and dequantizes the values if they are packed."""
        if not isinstance(values, Tensor):
            values = dequantize_parameter(self.source, name, values, torch.float32)
        slot, names = self._slots[name]
        assign(self.model, names, slot, values.to(self.device, slot.dtype).contiguous())

    def _load(self, layer: int | None) -> list[str]:
        names = [name for name in self._slots if self.layer_of(name) == layer]
        for name in names:
            self.set(name, self.source.tensors[name].read())
        return names

    @contextlib.contextmanager
    def layer(self, index: int) -> Iterator[Callable[[Tensor], Tensor]]:
        """Loads a layer for the `with` block, and yields a function that runs it."""
        arguments, options = self._arguments[index]

        def run(hidden: Tensor) -> Tensor:
            result = self.layers[index](hidden, *arguments, **options)
            if not isinstance(result, Tensor):
                raise ValueError(_not_a_stack(self.source.name))
            return result

        names = self._load(index)
        try:
            yield run
        finally:
            for name in names:
                assign(self.model, self._slots[name][1], self._slots[name][0], self._slots[name][0])

    def advance(self, run: Callable[[Tensor], Tensor], hidden: Tensor) -> None:
        """Applies the layer `run` to hidden states [windows, length, H], in place."""
        for batch in self.batches(len(hidden)):
            hidden[batch] = run(hidden[batch])

    def embed(self, ids: Tensor) -> Tensor:
        """Returns the first layer's input for token ids [windows, length]."""
        batches = (ids[batch].to(self.device) for batch in self.batches(len(ids)))
        return torch.cat([self._calls(batch)[0][0][0] for batch in batches])

    def logits(self, hidden: Tensor) -> Tensor:
        """Computes the logits from the last layer's output."""
        ids = hidden.new_zeros(hidden.shape[:2], dtype=torch.long)
        with replacing_forward(self.layers, lambda *arguments, **options: hidden):
            return self.model(input_ids=ids, use_cache=False).logits

    def _calls(self, ids: Tensor) -> list[tuple[tuple[Any, ...], dict[str, Any]]]:
        """Records the arguments that the model passes to each layer, such as masks and RoPE."""
        calls = []

        def record(*arguments: Any, **options: Any) -> Tensor:
            if not arguments:
                arguments = (options.pop("hidden_states"),)
            calls.append((arguments, options))
            return arguments[0]

        with replacing_forward(self.layers, record):
            try:
                self.model.base_model(input_ids=ids, use_cache=False)
            except (RuntimeError, ValueError, LookupError, TypeError) as error:
                raise ValueError(_not_a_stack(self.source.name)) from error
        return calls


@contextlib.contextmanager
def replacing_forward(modules: Iterable[nn.Module], forward: Callable[..., Any]) -> Iterator[None]:
    for module in modules:
        vars(module)["forward"] = forward
    try:
        yield
    finally:
        for module in modules:
            del vars(module)["forward"]


def load_float32(
    source: Checkpoint, activation_format: str | None, device: torch.device | str
) -> Any:
    """Loads the whole model to compute in float32, and leaves `source` usable."""
    return load_weights(with_new_skeleton(source, torch.float32), activation_format, device)


def layer_prefix(source: Checkpoint) -> str:
    """Returns the prefix of the decoder layers' weights, such as "model.layers."."""
    return _find_layers(source.skeleton, source.name)[0] + "."


def _not_a_stack(name: str) -> str:
    return f"{name} is not a plain stack of layers, so microscale cannot run it one at a time"


def _find_layers(model: Any, source: str) -> tuple[str, nn.ModuleList]:
    count = getattr(model.config.get_text_config(), "num_hidden_layers", None)
    for name, module in model.named_modules():
        if isinstance(module, nn.ModuleList) and len(module) == count:
            return name, module
    raise ValueError(_not_a_stack(source))
