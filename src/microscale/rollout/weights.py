"""The weights of an Engine's model: overwritten in place, freed, or shared with a policy."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from ..checkpoints.checkpoint import AnyTensor
from ..models.engine.derived import forget_derived
from ..models.layers import from_moe_order, owner_of, to_moe_order
from ..models.modules import PackedExperts, PackedWeight
from ..models.packing import check_finite
from ..models.towers import in_tower, tower_names
from ..tensor import QuantizedTensor, format_of
from .loader import WeightLoader, copy_of, same_values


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
            held.copy_(values)
            if held.dtype == torch.float16 != values.dtype:  # Casting to float16 may overflow.
                check_finite(f"{name}, as float16,", held)
        elif first in self._unowned:
            held.replace(copy_of(values.to(self._device)))  # The sender may reuse its buffer.
        else:
            held.overwrite(values)
        self._unowned.discard(first)

    def share(self, name: str, values: QuantizedTensor) -> None:
        """Holds a policy's packed weight without copying it, and never writes to its memory."""
        if self._loader.formats.get(name) != format_of(values):
            raise other_recipe(name, values)
        self._unowned.add(self._loader.first_names[name])
        getattr(*owner_of(self._model, name)).replace(values.to(self._device))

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
            else:
                held.data = held.new_zeros(()).expand(held.shape)  # peft reads the shape.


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
