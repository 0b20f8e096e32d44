"""Checks a trainer's tensors against the model's configuration, and quantizes them by the plan."""

import functools
import itertools
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..arguments import FLOAT_DTYPES, check_dtype, check_shape
from ..checkpoints.checkpoint import AnyTensor
from ..checkpoints.finite import check_scales, check_values
from ..checkpoints.folders.naming import KeyMap, Location
from ..checkpoints.skeleton import parameters_of
from ..formats import Format, get_format
from ..models.fusion import scale_groups
from ..models.layers import in_packed_order, owner_of, packed_shape
from ..models.plan import make_plan
from ..models.recipe import Recipe
from ..ops.codec import quantize_with_amax
from ..tensor import (
    QuantizedTensor,
    format_of,
    unprepared,
)
from .adapters import Merger, NamedTensors, unwrapped
from .targets import CODE_DTYPES, SUFFIXES, decode
from .ties import warn_of_ties


class Piece(NamedTuple):
    key: str  # what the trainer called it
    place: Location
    values: AnyTensor  # floats are the trainer's own memory, and may change once the next is read


class Intake:
    """One model's tensors, from its skeleton, and the format that the recipe gives each."""

    def __init__(self, skeleton: Any, recipe: Recipe) -> None:
        self.skeleton, self.recipe, self.naming = skeleton, recipe, KeyMap(skeleton)
        self.plan = make_plan(skeleton, recipe)
        self.formats = {name: get_format(f) for weight, f in self.plan for name in weight.names}
        self.scale_groups = scale_groups(self.plan)
        slots = parameters_of(skeleton).values()
        self.slots = {name: slot for slot, names in slots for name in names}
        self.first_names = {name: names[0] for _, names in slots for name in names}
        self._place, self._has_looked_for_ties = functools.cache(self.naming.place), False

    def pieces(
        self,
        named_tensors: NamedTensors,
        peft_config: Any,
        partial: bool = False,
        buffers: NamedTensors = (),
    ) -> Iterator[Piece]:
        """Unless `partial`, every parameter must come. `buffers` stand in for any that do not."""
        seen: dict[str, set[Location]] = {}
        parts: dict[str, dict[str, Tensor]] = {}  # of quantized matrices, by key and then suffix
        # Lazy, so that `seen` is whole by the time that it is asked.
        spare = ((k, v) for k, v in unwrapped(buffers) if k in self.slots and k not in seen)
        merger = Merger(peft_config, self._is_transposed)
        for key, values in itertools.chain(merger.merged(unwrapped(named_tensors)), spare):
            key, suffix, place = self._locate(key)
            if suffix or self._is_codes(place, values):
                if (joined := self._join(parts, key, suffix, place, values)) is None:
                    continue
                values = joined
            self._check(key, place, values)
            others = seen.setdefault(place.name, set())
            if (
                place in others
                or Location(place.name) in others
                or (others and place.expert is None)
            ):
                raise ValueError(f"{key} comes twice in the weights")
            others.add(place)
            yield Piece(key, place, values)
        for key in parts:
            raise ValueError(f"the weights lack the codes or the scales of {key}")
        if not partial:
            merger.check_whole()
            self._check_whole(seen)

    def quantized(
        self,
        key: str,
        place: Location,
        values: AnyTensor,
        rule: str | None,
        amax: Tensor | None = None,
    ) -> Any:
        """A stack comes out in `moe`'s arrangement."""
        if isinstance(values, QuantizedTensor):
            return values
        if values.dtype == torch.float32 and not self._has_looked_for_ties:
            warn_of_ties(key, values)
            self._has_looked_for_ties = True
        if values.ndim == 3:
            values = in_packed_order(self.skeleton, place.name, values)
        q = quantize_with_amax(values, self.formats[place.name].name, rule, amax)
        check_scales(key, q)
        return q

    def _locate(self, key: str) -> tuple[str, str, Location]:
        for suffix in ("", *SUFFIXES):
            stem = key.removesuffix(suffix)
            if (not suffix or stem != key) and (place := self._place(stem)):
                return stem, suffix, place
        raise ValueError(f"the weights hold {key}, which a {self._kind} has no place for")

    def _is_codes(self, place: Location, values: AnyTensor) -> bool:
        has_format = place.name in self.formats
        return has_format and isinstance(values, Tensor) and values.dtype in CODE_DTYPES

    def _join(
        self,
        parts: dict[str, dict[str, Tensor]],
        key: str,
        suffix: str,
        place: Location,
        values: AnyTensor,
    ) -> QuantizedTensor | None:
        own = parts.setdefault(key, {})
        if suffix in own or not isinstance(values, Tensor):
            raise ValueError(f"{key}{suffix} comes twice in the weights, or is no plain tensor")
        own[suffix] = values
        joined = decode(key, own, self._format(key, place), self._shape(place, is_packed=True))
        if joined is None:
            own[suffix] = values.clone()
        else:
            del parts[key]
        return joined

    def _check(self, key: str, place: Location, values: AnyTensor) -> None:
        is_packed = isinstance(values, QuantizedTensor)
        check_shape(key, values.shape, self._shape(place, is_packed), f"in this {self._kind}")
        if isinstance(values, QuantizedTensor):
            if format_of(values) != (format := self._format(key, place)):
                raise ValueError(f"{key} is {values.format}, but the recipe has {format.name}")
            check_values(key, values)
        elif self.slots[place.name].is_floating_point():
            check_dtype(key, values.dtype, FLOAT_DTYPES)

    def _format(self, key: str, place: Location) -> Format:
        if place.name not in self.formats:
            raise ValueError(f"{key} is quantized, but the recipe leaves it in floats")
        return self.formats[place.name]

    def _shape(self, place: Location, is_packed: bool) -> tuple[int, ...]:
        whole = tuple(self.slots[place.name].shape)
        if place.expert is not None:
            return whole[1] // place.matrices, whole[2]
        return packed_shape(self.skeleton, place.name) if is_packed else whole

    def _check_whole(self, seen: dict[str, set[Location]]) -> None:
        arrived = {self.first_names[name] for name in seen}
        absent = [name for name in dict.fromkeys(self.first_names.values()) if name not in arrived]
        missing = [name for name in absent if isinstance(self.slots[name], nn.Parameter)]
        for name, places in seen.items():
            if Location(name) not in places:
                missing += [
                    key
                    for expert, keys in enumerate(self.naming.expert_keys(name, always=True) or ())
                    for matrix, key in enumerate(keys)
                    if Location(name, expert, matrix, len(keys)) not in places
                ]
        if missing:
            more = f" and {len(missing) - 5} more" * (len(missing) > 5)
            raise ValueError(f"the weights lack {', '.join(missing[:5])}{more}")
        if absent:
            warnings.warn(
                f"the weights lack buffers such as {absent[0]}, which keep their old values; "
                "send state_dict() in place of named_parameters()",
                stacklevel=1,
            )

    def _is_transposed(self, key: str) -> bool:
        module, _ = owner_of(self.skeleton, self._locate(key)[2].name)
        return bool(getattr(module, "is_transposed", False))

    @property
    def _kind(self) -> str:
        return type(self.skeleton).__name__


def same_values(one: AnyTensor, other: AnyTensor) -> bool:
    if isinstance(one, QuantizedTensor) and isinstance(other, QuantizedTensor):
        one, other = unprepared(one), unprepared(other).to(one.device)
        pairs = zip(*((q.codes, q.scales, q.global_scale) for q in (one, other)), strict=True)
        return all(a is b or (a is not None and b is not None and a.equal(b)) for a, b in pairs)
    return isinstance(one, Tensor) and isinstance(other, Tensor) and one.equal(other.to(one))
