"""Checks the tensors that a trainer sends against the model, then quantizes and stacks them."""

import copy
import functools
import itertools
import warnings
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..arguments import FLOAT_DTYPES, check_dtype, check_shape
from ..checkpoints.checkpoint import AnyTensor, format_name
from ..checkpoints.folders.naming import KeyMap, Location
from ..checkpoints.skeleton import absent_towers, parameters_of
from ..checkpoints.values import check_scales, check_values, concatenate, stack
from ..formats import Format, get_format
from ..models.fusion import scale_groups
from ..models.layers import from_moe_order, in_packed_order, owner_of, packed_shape
from ..models.plan import make_plan
from ..models.recipe import Recipe
from ..models.towers import in_tower, tower_names, whole_skeleton
from ..ops.codec import amax_of, quantize_with_amax
from ..tensor import QuantizedTensor, format_of, unprepared
from .lora import LoraMerger, NamedTensors, unwrapped
from .targets import CODE_DTYPES, SUFFIXES, decode
from .training import dithered, warn_of_ties


class Update(NamedTuple):
    key: str  # The trainer's name for the tensor.
    location: Location
    values: AnyTensor  # May alias a buffer that the trainer reuses for its next tensor.


@dataclass
class Received:
    """What has come so far of one set of weights. It lets the set arrive in several calls."""

    seen: dict[str, set[Location]] = field(default_factory=dict)
    # Codes and scales that are not joined yet, by key and then by suffix.
    parts: dict[str, dict[str, Tensor]] = field(default_factory=dict)
    # Matrices that wait for the others of their NVFP4 scale group.
    waiting: dict[frozenset[str], list[Update]] = field(default_factory=dict)
    # Each group's amax is kept in case a tied copy comes later.
    amaxes: dict[frozenset[str], Tensor | None] = field(default_factory=dict)
    matrices: dict[tuple[str, int], dict[int, Update]] = field(default_factory=dict)
    experts: dict[str, dict[int, AnyTensor]] = field(default_factory=dict)

    def check_nothing_waits(self) -> None:
        for key in self.parts:
            raise ValueError(f"the weights lack the codes or the scales of {key}")
        for key, _, _ in itertools.chain(*self.waiting.values()):
            raise ValueError(
                f"{key} shares its global scale with a matrix that the weights lack; "
                "send a layer's matrices in one call"
            )


class WeightLoader:
    """Checks a trainer's tensors against a meta-device model, and quantizes them by a recipe.

    With `dither`, float32 weights are `dithered` on their way to the quantizer.
    """

    def __init__(self, skeleton: Any, recipe: Recipe, dither: bool = False) -> None:
        self.skeleton, self.recipe, self.naming = skeleton, recipe, KeyMap(skeleton)
        self._dither = dither
        self.plan = make_plan(skeleton, recipe)
        self.formats = {name: get_format(f) for weight, f in self.plan for name in weight.names}
        self.scale_groups = scale_groups(self.plan)
        params = parameters_of(skeleton).values()
        self.params = {name: param for param, names in params for name in names}
        self.first_names = {name: names[0] for _, names in params for name in names}
        self._find, self._has_looked_for_ties = functools.cache(self.naming.locate), False

    def updates(
        self,
        named_tensors: NamedTensors,
        peft_config: Any,
        partial: bool = False,
        buffers: Iterable[tuple[str, AnyTensor]] = (),
    ) -> Iterator[Update]:
        """Yields the trainer's tensors, validated and with LoRA adapters merged.

        `buffers`, which are `unwrapped` already, fill in for those that were not sent. Unless
        `partial`, raises if a weight is missing.
        """
        received = Received()
        seen = received.seen
        merger = LoraMerger(peft_config, self._is_transposed)
        yield from self.located(merger.merged(unwrapped(named_tensors)), received)
        in_use = merger.in_use(buffers).items()
        unsent = [(k, v) for k, v in in_use if k in self.params and k not in seen]
        yield from self.located(unsent, received)
        received.check_nothing_waits()
        if not partial:
            merger.check_complete()
            self.check_complete(seen)

    def located(
        self, named: Iterable[tuple[str, AnyTensor]], received: Received
    ) -> Iterator[Update]:
        """Validates tensors without wrappers or adapters, and joins codes to their scales."""
        for key, values in named:
            if (found := self._locate(key)) is None:
                continue
            key, suffix, location = found
            if suffix or self._is_codes(location, values):
                if (joined := self._join(received.parts, key, suffix, location, values)) is None:
                    continue
                values = joined
            self._check(key, location, values)
            others = received.seen.setdefault(location.name, set())
            if _overlaps(location, others):
                raise ValueError(f"{key} comes twice in the weights")
            others.add(location)
            if self._dither and location.name in self.formats and isinstance(values, Tensor):
                values = dithered(values, self.first_names[location.name])
            yield Update(key, location, values)

    def entry_of(self, key: str) -> str | None:
        """Returns the state dict entry that a trainer's tensor is a part of, if there is one."""
        found = self._search(key)
        return found[2].name if found else None

    def has_come(self, key: str, received: Received) -> bool:
        """Returns whether a tensor of this name would repeat anything that has been received."""
        if (found := self._search(key)) is None:
            return False
        key, suffix, location = found
        seen = received.seen.get(location.name, set())
        return suffix in received.parts.get(key, ()) or _overlaps(location, seen)

    def quantized(
        self,
        key: str,
        location: Location,
        values: AnyTensor,
        rule: str | None,
        amax: Tensor | None = None,
    ) -> Any:
        """Quantizes one tensor to its recipe's format. Stacked experts come out as [E, N, K]."""
        if isinstance(values, QuantizedTensor):
            return values
        if values.dtype == torch.float32 and not self._has_looked_for_ties:
            warn_of_ties(key, values)
            self._has_looked_for_ties = True
        if location.expert is None:
            values = in_packed_order(self.skeleton, location.name, values)
        q = quantize_with_amax(values, self.formats[location.name].name, rule, amax)
        check_scales(key, q)
        return q

    def _search(self, key: str) -> tuple[str, str, Location] | None:
        for suffix in ("", *SUFFIXES):
            stem = key.removesuffix(suffix)
            if (not suffix or stem != key) and (location := self._find(stem)):
                return stem, suffix, location
        return None

    def _locate(self, key: str) -> tuple[str, str, Location] | None:
        """Returns the key, its suffix and its place, or None for a tower that the model lacks."""
        if found := self._search(key):
            return found
        # A policy with towers attached has the config of its text model alone.
        if in_tower(key, self._absent_towers):
            warnings.warn(
                f"the weights of {', '.join(self._absent_towers)} are left out, since the "
                "configuration is the text model's; the whole model's would take them",
                stacklevel=1,
            )
            return None
        raise ValueError(f"the weights hold {key}, which a {self._kind} has no place for")

    @functools.cached_property
    def _absent_towers(self) -> list[str]:
        try:
            return absent_towers(self.skeleton)
        except ValueError:  # The multimodal class cannot be built, so no policy has its towers.
            return []

    def _is_codes(self, location: Location, values: AnyTensor) -> bool:
        has_format = location.name in self.formats
        return has_format and isinstance(values, Tensor) and values.dtype in CODE_DTYPES

    def _join(
        self,
        parts: dict[str, dict[str, Tensor]],
        key: str,
        suffix: str,
        location: Location,
        values: AnyTensor,
    ) -> QuantizedTensor | None:
        own = parts.setdefault(key, {})
        if suffix in own or not isinstance(values, Tensor):
            raise ValueError(f"{key}{suffix} comes twice in the weights, or is no plain tensor")
        own[suffix] = values
        joined = decode(
            key, own, self._format(key, location), self._shape(location, is_packed=True)
        )
        if joined is None:
            own[suffix] = values.clone()
        else:
            del parts[key]
        return joined

    def _check(self, key: str, location: Location, values: AnyTensor) -> None:
        is_packed = isinstance(values, QuantizedTensor)
        check_shape(key, values.shape, self._shape(location, is_packed), f"in this {self._kind}")
        if isinstance(values, QuantizedTensor):
            if format_of(values) != (format := self._format(key, location)):
                raise ValueError(f"{key} is {values.format}, but the recipe has {format.name}")
            check_values(key, values)
        elif self.params[location.name].is_floating_point():
            check_dtype(key, values.dtype, FLOAT_DTYPES)

    def _format(self, key: str, location: Location) -> Format:
        if location.name not in self.formats:
            raise ValueError(f"{key} is quantized, but the recipe leaves it in floats")
        return self.formats[location.name]

    def _shape(self, location: Location, is_packed: bool) -> tuple[int, ...]:
        packed = packed_shape(self.skeleton, location.name)
        if location.expert is not None:
            return packed[1] // location.matrices, packed[2]
        return packed if is_packed else tuple(self.params[location.name].shape)

    @functools.cached_property
    def _optional_towers(self) -> list[str]:
        """A policy that is only the text model has no towers to send."""
        return tower_names(self.skeleton) if whole_skeleton(self.skeleton) else []

    def needed_from_any_policy(self) -> set[str]:
        """Returns the first names of the entries without which no update is complete."""
        names = (name for name, param in self.params.items() if isinstance(param, nn.Parameter))
        return {self.first_names[n] for n in names if not in_tower(n, self._optional_towers)}

    def check_complete(self, seen: dict[str, set[Location]], spared: Container[str] = ()) -> None:
        """Raises if a weight is missing, unless its first name is among the `spared`."""
        arrived, towers = {self.first_names[name] for name in seen}, self._optional_towers
        names = dict.fromkeys(self.first_names.values())
        absent = [name for name in names if name not in arrived and name not in spared]
        if not any(in_tower(name, towers) for name in arrived):
            absent = [name for name in absent if not in_tower(name, towers)]
        missing = [name for name in absent if isinstance(self.params[name], nn.Parameter)]
        for name, places in seen.items():
            if Location(name) not in places and name not in spared:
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
        if (found := self._locate(key)) is None:
            return False
        module, _ = owner_of(self.skeleton, found[2].name)
        return bool(getattr(module, "is_transposed", False))

    @property
    def _kind(self) -> str:
        return type(self.skeleton).__name__


def _overlaps(location: Location, others: set[Location]) -> bool:
    has_stack = Location(location.name) in others
    return location in others or has_stack or (bool(others) and location.expert is None)


def same_values(one: AnyTensor, other: AnyTensor) -> bool:
    if isinstance(one, QuantizedTensor) and isinstance(other, QuantizedTensor):
        one, other = unprepared(one), unprepared(other).to(one.device)
        pairs = zip(*((q.codes, q.scales, q.global_scale) for q in (one, other)), strict=True)
        return all(a is b or (a is not None and b is not None and a.equal(b)) for a, b in pairs)
    return isinstance(one, Tensor) and isinstance(other, Tensor) and one.equal(other.to(one))


def complete_tensors(
    loader: WeightLoader,
    updates: Iterator[Update],
    device: torch.device,
    received: Received | None = None,
) -> Iterator[tuple[str, AnyTensor]]:
    """Yields whole state dict entries: quantized by the recipe, and with experts stacked.

    An entry that `updates` leaves unfinished stays in `received`, for a later call.
    """
    state = received or Received()
    matrices, experts = state.matrices, state.experts
    for update in quantize_scale_groups(loader, updates, device, received):
        name, expert, matrix, count = update.location
        if expert is None:
            yield name, _finished(loader, update, device)
            continue
        own = matrices.setdefault((name, expert), {})
        if len(own) + 1 < count:
            own[matrix] = update._replace(values=copy_of(update.values))
            continue
        parts = matrices.pop((name, expert)) | {matrix: update}
        joined = _joined([parts[index] for index in range(count)])
        values = _finished(loader, joined, device)
        done = experts.setdefault(name, {})
        done[expert] = copy_of(values) if values is update.values else values
        if len(done) == len(loader.params[name]):
            yield name, _stacked(loader, name, experts.pop(name))


def _stacked(loader: WeightLoader, name: str, experts: dict[int, AnyTensor]) -> AnyTensor:
    values = stack(len(experts), experts.pop)
    if isinstance(values, Tensor):
        return from_moe_order(values, *owner_of(loader.skeleton, name))
    return values


def quantize_scale_groups(
    loader: WeightLoader,
    updates: Iterator[Update],
    device: torch.device | None = None,
    received: Received | None = None,
) -> Iterator[Update]:
    """Quantizes matrices that share an NVFP4 global scale once their entire group has arrived.

    Other tensors pass through. A matrix that arrives quantized keeps its own global scale. An
    unfinished group is an error, unless it can stay in `received`.
    """
    state = received or Received()
    waiting, amaxes = state.waiting, state.amaxes
    for update in updates:
        group = loader.scale_groups.get(loader.first_names[update.location.name])
        if group is None:
            yield update
            continue
        members = waiting.setdefault(group, [])
        if group not in amaxes:
            if {loader.first_names[member.location.name] for member in (*members, update)} != group:
                members.append(update._replace(values=copy_of(update.values)))
                continue
            floats = [m.values for m in (*members, update) if isinstance(m.values, Tensor)]
            amaxes[group] = amax_of(floats) if floats else None
        members.append(update)
        while members:
            key, location, values = members.pop(0)
            values = values if device is None else values.to(device)
            values = loader.quantized(
                key, location, values, loader.recipe.scale_rule, amaxes[group]
            )
            yield Update(key, location, values)
    if received is None:
        state.check_nothing_waits()


def _finished(loader: WeightLoader, update: Update, device: torch.device) -> AnyTensor:
    key, location, values = update
    if location.name in loader.formats:
        return loader.quantized(key, location, values.to(device), loader.recipe.scale_rule)
    check_values(key, values)
    return values


def _joined(parts: list[Update]) -> Update:
    """Concatenates an expert's gate and up matrices, to quantize them together as loading does."""
    first, key = parts[0], " or ".join(part.key for part in parts)
    if len({isinstance(part.values, Tensor) for part in parts}) > 1:
        raise ValueError(f"{key} is quantized and the other is not; send them alike")
    values = concatenate([part.values for part in parts], 0)
    if format_name(values) != format_name(first.values) and isinstance(values, QuantizedTensor):
        raise ValueError(f"{key} ends inside a block of {format_name(first.values)}; send floats")
    return Update(key, first.location, values)


def copy_of(values: AnyTensor) -> AnyTensor:
    return values.clone() if isinstance(values, Tensor) else copy.deepcopy(values)
