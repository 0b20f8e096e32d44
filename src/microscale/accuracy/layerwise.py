"""Runs a checkpoint's own forward in float32, with one layer's weights in memory at a time.

Nothing here knows what a layer takes or returns. The model's `forward` computes the arguments and
does all the work between layers, and each call of a layer is handed to the caller to run.
"""

import contextlib
import copy
import dataclasses
import functools
import math
import threading
from collections.abc import Callable, Iterator, Mapping, MutableMapping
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
from ..models.experts import routed_calls
from ..models.layers import owner_of
from ..models.towers import in_tower, tower_names

# A forward would keep these for every layer, which takes memory and changes no logit.
_RECORDINGS = ("output_hidden_states", "output_attentions", "output_router_logits")
_forward = threading.local()  # has `on_call` and `on_hidden` for the forward that this thread runs


class CannotRun(ValueError):
    def __init__(self, source: str, reason: str) -> None:
        super().__init__(f"microscale cannot run {source} one layer at a time: {reason}")


class StopForward(BaseException):
    """Ends a forward early. It is no Exception, so that a model's own code cannot catch it."""


@dataclasses.dataclass
class Call:
    """One call that a model makes to the layer `index`. Run it while that layer is loaded."""

    source: str
    index: int
    layer: nn.Module
    arguments: tuple[Any, ...]
    options: dict[str, Any]

    def run(self) -> Any:
        """Runs the layer, which may leave state in its arguments, such as shared KV."""
        with refusing_errors(self.source):
            return type(self.layer).forward(self.layer, *self.arguments, **self.options)

    def copied(self, change: Callable[[Tensor], Tensor] = torch.clone) -> "Call":
        """Returns a call with arguments of its own, whose run leaves this call's as they are."""
        arguments, options = _mapped((self.arguments, self.options), change)
        return dataclasses.replace(self, arguments=arguments, options=options)


class Layerwise:
    """A text model whose layers load on request. Its other weights stay loaded, but for towers'.

    Weights that are not loaded read as NaN, so a model that uses one out of turn gives no number.
    """

    @torch.inference_mode(False)  # An inference tensor cannot be another tensor's `data`.
    def __init__(self, source: Checkpoint, device: torch.device | str) -> None:
        self.source = with_new_skeleton(source, torch.float32)
        self.device = torch.empty(0, device=device).device  # "cuda" depends on the thread
        self.model = model = self.source.skeleton.eval().requires_grad_(False)
        for config in (model.config, model.config.get_text_config()):
            config.update({key: False for key in _RECORDINGS if getattr(config, key, False)})
            config.return_dict = True
        layers = find_stack(model, source.name)
        self.layers = [model.get_submodule(name) for name in layers]
        self._body = model.get_submodule(find_body(model, source.name))
        self._body.register_forward_hook(lambda _, __, output: _forward.on_hidden(output))
        for index, layer in enumerate(self.layers):
            vars(layer)["forward"] = functools.partial(_hand_over, source.name, index, layer)

        compute_buffers(model, self.device)
        towers = tower_names(model)
        self._tensors: dict[str, Tensor] = {}
        self._users: dict[str, list[int | None]] = {}  # the layers that share each weight
        self._streamed: list[str] = []
        self._loaded: list[str] = []
        for name, (slot, names) in parameters_of(model).items():
            assign(model, names, slot, _stand_in(slot, self.device))
            self._tensors[name] = getattr(*owner_of(model, name))
            self._users[name] = users = [layer_index(layers, alias) for alias in names]
            if None not in users and slot.ndim >= 2 and slot.is_floating_point():
                self._streamed.append(name)
            elif not all(in_tower(alias, towers) for alias in names):
                self.set(name, self.source.tensors[name].read())
        # All experts are then called alike, and Llama 4 runs only the chosen ones, not all 128.
        self._adapters = contextlib.ExitStack()
        self._adapters.enter_context(routed_calls(model))

    def layer_of(self, name: str) -> int | None:
        """Returns the first layer that holds a weight, or None if it is used outside the layers."""
        users = self._users[name]
        return None if None in users else users[0]

    @torch.inference_mode(False)
    def set(self, name: str, values: AnyTensor) -> None:
        """Gives a parameter new values, and dequantizes them if they are packed."""
        if not isinstance(values, Tensor):
            values = dequantize_parameter(self.source, name, values, torch.float32)
        tensor = self._tensors[name]
        tensor.data = values.to(self.device, tensor.dtype, copy=values.is_inference()).contiguous()

    @torch.inference_mode(False)
    def load(self, index: int | None) -> None:
        """Frees the layer that is loaded, and reads the original weights of this one, if any.

        Parameters keep their identity, so an autograd graph can outlive their values.
        """
        for name in self._loaded:
            self._tensors[name].data = _stand_in(self._tensors[name], self.device)
        self._loaded = [name for name in self._streamed if index in self._users[name]]
        for name in self._loaded:
            self.set(name, self.source.tensors[name].read())

    def hidden(self, ids: Tensor, on_call: Callable[[Call], Any], check: bool = False) -> Tensor:
        """Returns the final hidden states for ids [windows, length]. `on_call` runs each layer.

        With `check` the forward goes on through the head, and must agree with `logits`.
        """
        found = []

        def on_hidden(output: Any) -> None:
            self._output_type = type(output)
            found.append(output.last_hidden_state)
            if not check:
                raise StopForward(found)

        ids = ids.to(self.device)
        _forward.on_call, _forward.on_hidden = on_call, on_hidden
        try:
            with refusing_errors(self.source.name):
                whole = self.model(input_ids=ids, use_cache=False).logits
        except StopForward as stop:
            if not stop.args:  # It came from `on_call`.
                raise
            return found[0]
        finally:
            vars(_forward).clear()
        if len(found) != 1 or not _agree(self.logits(found[0], ids), whole):
            raise CannotRun(self.source.name, "its logits need more than its last hidden states")
        return found[0]

    def logits(self, hidden: Tensor, ids: Tensor) -> Tensor:
        """Computes the logits from what `hidden` returned for these ids."""
        output = self._output_type(last_hidden_state=hidden)
        _forward.on_hidden = lambda _: None
        with (
            replacing_forward(self._body, lambda *arguments, **options: output),
            refusing_errors(self.source.name),
        ):
            return self.model(input_ids=ids.to(self.device), use_cache=False).logits


def _hand_over(
    source: str, index: int, layer: nn.Module, /, *arguments: Any, **options: Any
) -> Any:
    return _forward.on_call(Call(source, index, layer, arguments, options))


def _stand_in(like: Tensor, device: torch.device | str) -> Tensor:
    """Returns a tensor of this shape and dtype that takes no memory."""
    value = math.nan if like.is_floating_point() else 0
    return torch.full((), value, dtype=like.dtype, device=device).expand(like.shape)


def _agree(one: Tensor, other: Tensor) -> bool:
    # A NaN is reported later, with a better remedy.
    return one.shape == other.shape and torch.allclose(one, other, 1e-4, 1e-4, equal_nan=True)


@contextlib.contextmanager
def refusing_errors(source: str) -> Iterator[None]:
    """Turns an error in the model's own code into a refusal that names the model."""
    try:
        yield
    except (CannotRun, torch.OutOfMemoryError):
        raise
    except (RuntimeError, LookupError, TypeError, AttributeError) as error:
        raise CannotRun(source, f"its forward raises {error!r}") from error


@contextlib.contextmanager
def replacing_forward(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    own = vars(module).get("forward")
    vars(module)["forward"] = forward
    try:
        yield
    finally:
        del vars(module)["forward"]
        if own is not None:
            vars(module)["forward"] = own


@contextlib.contextmanager
def watching(module: nn.Module, take: Callable[[Tensor], object]) -> Iterator[None]:
    """Calls take(x) with the input of each forward call of `module` inside the `with` block."""

    def hook(_: nn.Module, arguments: tuple[Tensor, ...], options: dict[str, Tensor]) -> None:
        take([*arguments, *options.values()][0])

    with module.register_forward_pre_hook(hook, with_kwargs=True):
        yield


def _mapped(value: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """Copies nested containers. PyTorch's pytrees would take a UserDict for a leaf."""
    if isinstance(value, MutableMapping):
        twin = copy.copy(value)
        for key, item in value.items():
            twin[key] = _mapped(item, change)
        return twin
    if type(value) in (list, tuple):
        return type(value)(_mapped(item, change) for item in value)
    return change(value) if isinstance(value, Tensor) else value


def tensors_in(value: Any) -> list[Tensor]:
    """Lists the tensors in nested containers. In a layer's result, the hidden states are first."""
    if isinstance(value, Mapping | list | tuple):
        items = value.values() if isinstance(value, Mapping) else value
        return [tensor for item in items for tensor in tensors_in(item)]
    return [value] if isinstance(value, Tensor) else []


def find_stack(model: nn.Module, source: str) -> dict[str, int]:
    """Numbers the text model's layers by name: the blocks in its outermost lists of modules."""
    layers: dict[str, int] = {}
    towers = tower_names(model)
    for name, module in model.named_modules():
        is_outermost = not in_tower(name, towers) and layer_index(layers, name) is None
        if isinstance(module, nn.ModuleList) and is_outermost:
            for key, block in module.named_children():
                # A model may read a lone projection's weight without calling it.
                if any(True for _ in block.children()):
                    layers[f"{name}.{key}"] = len(layers)
    if not layers:
        raise CannotRun(source, "it has no list of layers")
    return layers


def layer_index(layers: dict[str, int], name: str) -> int | None:
    """Returns the number of the layer that holds this module or parameter, if one does."""
    while name and name not in layers:
        name = name.rpartition(".")[0]
    return layers.get(name)


def find_body(model: nn.Module, source: str) -> str:
    """Names the innermost transformers model around all the layers. The head is outside it."""
    from transformers import PreTrainedModel

    layers = find_stack(model, source)
    around = [
        name
        for name, module in model.named_modules()
        if isinstance(module, PreTrainedModel) and all(n.startswith(f"{name}.") for n in layers)
    ]
    if not around:
        raise CannotRun(source, "its layers are not in one decoder below its head")
    return around[-1]


def without_towers(source: Checkpoint) -> Checkpoint:
    """Returns the checkpoint without its towers' tensors."""
    towers, names = tower_names(source.skeleton), parameters_of(source.skeleton)
    tensors = {
        name: stored
        for name, stored in source.tensors.items()
        if not all(in_tower(alias, towers) for alias in names[name][1])
    }
    return dataclasses.replace(source, tensors=tensors)


def load_float32(
    source: Checkpoint,
    activation_format: str | None,
    device: torch.device | str,
    experts_device: torch.device | str | None = None,
) -> Any:
    """Loads the whole text model to compute in float32, and leaves `source` usable."""
    text = with_new_skeleton(without_towers(source), torch.float32)
    towers = {
        n: found for n, found in parameters_of(text.skeleton).items() if n not in text.tensors
    }
    model = load_weights(text, activation_format, device, experts_device=experts_device)
    for slot, names in towers.values():  # A model takes its device from its first parameter.
        assign(model, names, slot, _stand_in(slot, device))
    return model
