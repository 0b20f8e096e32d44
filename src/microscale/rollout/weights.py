"""The weights of an Engine's model: overwritten in place, freed, or shared with a policy."""

import copy
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from ..checkpoints.checkpoint import AnyTensor
from ..models.engine.derived import forget_derived
from ..models.layers import from_moe_order, owner_of, to_moe_order
from ..models.mixins import overriding, own_class
from ..models.modules import PackedExperts, PackedWeight
from ..models.packing import check_finite
from ..models.towers import in_tower, tower_names
from ..tensor import QuantizedTensor, format_of
from .loader import WeightLoader, same_values


class Weights:
    """Writes to a model's state dict entries, which `loader` describes, on one device."""

    def __init__(self, model: Any, loader: WeightLoader, device: torch.device) -> None:
        self._model, self._loader, self._device = model, loader, device
        # A trainer need not send buffers or towers, so only the others can be given up.
        towers = tower_names(model)
        self.replaceable = {
            name
            for name in loader.first_names.values()
            if isinstance(loader.params[name], nn.Parameter) and not in_tower(name, towers)
        }
        # These have no memory of their own to overwrite, being freed or a policy's.
        self._unowned: set[str] = set()

    def write(self, name: str, values: AnyTensor, is_tied_copy: bool) -> None:
        module, attribute = owner_of(self._model, name)
        held, first = getattr(module, attribute), self._loader.first_names[name]
        if is_tied_copy:
            if not same_values(held.tensor if isinstance(held, PackedWeight) else held, values):
                raise untied(name, self._loader)
        elif not isinstance(values, QuantizedTensor):
            if isinstance(module, PackedExperts):
                values = to_moe_order(values, *owner_of(self._loader.skeleton, name))
            if first in self._unowned:
                held.data = held.new_empty(values.shape)
            check_fits(name, values, held.dtype)
            held.copy_(values)
        elif first in self._unowned:
            # The sender may reuse its buffer.
            _replace(held, copy.deepcopy(values.to(self._device)))
        else:
            held.overwrite(values)
        self._unowned.discard(first)

    def share(self, name: str, values: QuantizedTensor) -> None:
        """Holds a policy's packed weight without copying it, and never writes to its memory."""
        if self._loader.formats.get(name) != format_of(values):
            raise other_recipe(name, values)
        self._unowned.add(self._loader.first_names[name])
        _replace(getattr(*owner_of(self._model, name)), values.to(self._device))

    def in_own_order(
        self, pairs: Iterable[tuple[str, AnyTensor]], packed: Iterable[str]
    ) -> Iterator[tuple[str, AnyTensor]]:
        """Undoes `moe`'s order, in which a policy holds the biases of its `packed` experts."""
        owners = {name.rpartition(".")[0] for name in packed}
        for name, values in pairs:
            is_beside = name in self._loader.params and name.rpartition(".")[0] in owners
            is_experts = is_beside and isinstance(owner_of(self._model, name)[0], PackedExperts)
            if is_experts and isinstance(values, torch.Tensor):
                values = from_moe_order(values, *owner_of(self._loader.skeleton, name))
            yield name, values

    def free(self) -> None:
        """Frees the replaceable weights. The model cannot run until each is written again."""
        self._unowned |= self.replaceable
        for name in self.replaceable:
            held = getattr(*owner_of(self._model, name))
            forget_derived(held)
            if isinstance(held, PackedWeight):
                held.free()
                held.__class__ = overriding(held, _Freed)
            else:
                held.data = held.new_zeros(()).expand(held.shape)  # peft reads the shape.


class _Freed(nn.Module):
    """A mixin for a freed PackedWeight, which a caller may still reach through the model."""

    def __getattr__(self, name: str) -> Any:
        if name in ("tensor", "stack"):
            raise RuntimeError(
                "this model's engine has released its weights; call its update_weights with all "
                "of them"
            )
        return super().__getattr__(name)


def _replace(held: PackedWeight, values: QuantizedTensor) -> None:
    held.__class__ = own_class(held)
    held.replace(values)


def check_fits(name: str, values: torch.Tensor, dtype: torch.dtype) -> None:
    """Raises if casting finite values to `dtype` would overflow, as only float16 can."""
    # A scalar may be a bound that is infinite on purpose.
    if dtype == torch.float16 != values.dtype and (values.ndim or values.isfinite()):
        check_finite(f"{name}, as float16,", values.to(dtype))


def untied(name: str, loader: WeightLoader) -> ValueError:
    first = loader.first_names[name]
    tied = [other for other in loader.first_names if loader.first_names[other] == first]
    return ValueError(
        f"the configuration ties {' to '.join(tied)}, but they differ; "
        "set tie_word_embeddings to False to train them apart"
    )


def other_recipe(name: str, values: QuantizedTensor) -> ValueError:
    return ValueError(
        f"the policy's adapters are trained over {name} in {values.format}, which the sampler's "
        "recipe does not keep; give it the recipe that the policy was loaded with"
    )
