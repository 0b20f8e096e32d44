"""Between a folder's tensor names and a model's, by transformers' own renamings and mergings."""

import copy
import functools
import re
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...formats import FORMATS
from ...models.layers import is_experts, owner_of
from ..checkpoint import WHOLE, Stored, Values, listed
from ..values import concatenate, stack, take

# Buffers that older checkpoints stored, and that are computed from the configuration.
_OBSOLETE = (r"rotary_emb\.inv_freq$", r"\.position_ids$")

# What the matrices of a stack are called where each expert is stored by itself.
_SPELLINGS = (
    {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)},
    {"gate_up_proj": ("w1", "w3"), "down_proj": ("w2",)},
)
_EXPERT_KEY = re.compile(r"(?P<experts>.+)\.(?P<expert>\d+)\.(?P<matrix>\w+)\.weight")


class Place(NamedTuple):
    """One of a model's tensors, or one expert's matrix in a stack."""

    name: str
    expert: int | None = None
    matrix: int = 0  # which of the expert's matrices: the gate's is 0, and up's is 1
    matrices: int = 1


class Naming:
    def __init__(self, skeleton: Any) -> None:
        from transformers import core_model_loading as rules
        from transformers.conversion_mapping import get_model_conversion_mapping

        mapping = get_model_conversion_mapping(skeleton)
        self._skeleton, self._rules, self._slots = skeleton, rules, skeleton.state_dict()
        self._renamings = [rule for rule in mapping if isinstance(rule, rules.WeightRenaming)]
        self._converters = [rule for rule in mapping if isinstance(rule, rules.WeightConverter)]

    def _in_model(self, key: str) -> tuple[str, str | None]:
        """The model's name for `key`, and the pattern of the converter that it goes through."""
        name, pattern = self._rules.rename_source_key(
            key, self._renamings, self._converters, self._skeleton.base_model_prefix, self._slots
        )
        return (key, None) if name not in self._slots and key in self._slots else (name, pattern)

    @functools.cached_property
    def _reversed_renamings(self) -> list[Any]:
        from transformers.conversion_mapping import get_model_conversion_mapping

        mapping = get_model_conversion_mapping(self._skeleton, add_legacy=False)
        renamings = [rule for rule in mapping if type(rule) is self._rules.WeightRenaming]
        return [rule.reverse_transform() for rule in reversed(renamings)]

    def _in_file(self, name: str) -> str:
        for rule in self._reversed_renamings:
            name = rule.rename_source_key(name)[0]
        return name

    def key(self, name: str) -> str:
        """The name that the model's publisher would store this tensor under, as it is."""
        key = self._in_file(name)
        return key if self._in_model(key) == (name, None) else name

    def can_split(self, name: str) -> bool:
        """Whether this is a stack of experts that can be stored one by one."""
        module, attribute = owner_of(self._skeleton, name)
        if not is_experts(module) or attribute not in _SPELLINGS[0]:
            return False
        return bool(module.is_concatenated and not module.is_transposed and not module.has_bias)

    def expert_keys(self, name: str, always: bool) -> list[list[str]] | None:
        """For each expert, its matrices' keys. Unless `always`, only if transformers knows them."""
        if not self.can_split(name):
            return None
        module, _, attribute = name.rpartition(".")
        options = [(self._in_file(f"{module}.")[:-1], s[attribute]) for s in _SPELLINGS]
        known = [o for o in options if self._in_model(f"{o[0]}.0.{o[1][0]}.weight")[0] == name]
        if not known and not always:
            return None
        return self._keys(name, *(known or options)[0])

    def _keys(self, name: str, experts: str, matrices: tuple[str, ...]) -> list[list[str]]:
        count = len(self._slots[name])
        return [[f"{experts}.{e}.{matrix}.weight" for matrix in matrices] for e in range(count)]

    def place(self, key: str) -> Place | None:
        """Where the model keeps what a folder or a trainer calls `key`, if anywhere."""
        if key in self._slots:
            return Place(key)
        if (match := _EXPERT_KEY.fullmatch(key)) and (found := self._stack_of(match)):
            (name, matrices), expert = found, int(match["expert"])
            place = Place(name, expert, matrices.index(match["matrix"]), len(matrices))
            return place if expert < len(self._slots[name]) else None
        name, pattern = self._in_model(key)
        return Place(name) if name in self._slots and pattern is None else None

    def matrices(self, name: str, values: Values) -> list[tuple[str, Any]]:
        """The tensor under its key, or each expert's matrices under theirs."""
        keys = self.expert_keys(name, always=not isinstance(values, Tensor))
        return [(self.key(name), values)] if keys is None else split_stack(values, keys)

    def to_model(self, tensors: dict[str, Stored], source: str) -> dict[str, Stored]:
        """A folder's tensors under the model's names. One that has no place is an error."""
        ignored = [*_OBSOLETE, *(self._skeleton._keys_to_ignore_on_load_unexpected or ())]
        left, named, unexpected = dict(tensors), {}, []
        merged: dict[str, list[tuple[str, str]]] = {}
        for key in sorted(tensors, key=self._rules.dot_natural_key):  # experts in numerical order
            if key not in left:
                continue
            name, pattern = self._in_model(key)
            if (found := self._find_stack(key, len(tensors))) and found[0] not in named:
                named[found[0]] = _stacked(*found, left, source)
            elif name not in self._slots or name in named:
                unexpected += [] if any(re.search(p, name) for p in ignored) else [key]
            elif pattern is None:
                named[name] = left.pop(key)
            else:
                merged.setdefault(name, []).append((key, pattern))
        if unexpected:
            raise ValueError(
                f"{source} holds {listed(unexpected)}, which its config.json has no place for"
            )
        for name, parts in merged.items():
            named |= self._converted(name, parts, tensors, source)
        return named

    def _find_stack(self, key: str, most: int) -> tuple[str, list[list[str]]] | None:
        """If `key` is one expert's matrix: the stack's name, and every key of that stack."""
        if not (match := _EXPERT_KEY.fullmatch(key)) or not (found := self._stack_of(match)):
            return None
        name, matrices = found
        if len(self._slots[name]) > max(most, 4096):
            raise ValueError(f"{name} claims more experts than there are tensors")
        return name, self._keys(name, match["experts"], matrices)

    def _stack_of(self, match: re.Match[str]) -> tuple[str, tuple[str, ...]] | None:
        """The stack that an expert's matrix is in, and what each expert's matrices are called."""
        for spelling in _SPELLINGS:
            for attribute, matrices in spelling.items():
                if match["matrix"] in matrices:
                    name, _ = self._in_model(f"{match['experts']}.{attribute}")
                    if name in self._slots and self.can_split(name):
                        return name, matrices
        return None

    def _converted(
        self, name: str, parts: list[tuple[str, str]], tensors: dict[str, Stored], source: str
    ) -> dict[str, Stored]:
        """What one of transformers' converters makes of some floats."""
        if packed := [key for key, _ in parts if tensors[key].is_packed]:
            raise ValueError(f"microscale cannot make {name} of the quantized {packed[0]}")
        rule = next(rule for rule in self._converters if parts[0][1] in rule.source_patterns)

        def convert(on_meta: bool) -> dict[str, Tensor]:
            converter: Any = copy.deepcopy(rule)
            for key, pattern in parts:
                # A stack is merged in order, so a gap in its numbering would shift later experts.
                place = len(converter.collected_tensors.get(pattern, ()))
                if "*" in pattern and str(place) != re.findall(r"\.(\d+)\.", key)[-1]:
                    raise ValueError(f"{source} lacks parts of {name}: the one before {key}")
                hollow = functools.partial(torch.empty, tensors[key].shape, device="meta")
                converter.add_tensor(name, key, pattern, hollow if on_meta else tensors[key].read)
            try:
                made = converter.convert(name, model=self._skeleton, config=self._skeleton.config)
            except (RuntimeError, ValueError) as error:
                raise ValueError(
                    f"{source} lacks parts of {name}, or their shapes differ"
                ) from error
            return {target: v[0] if isinstance(v, list) else v for target, v in made.items()}

        def stored(target: str, shape: torch.Size) -> Stored:
            first = tensors[parts[0][0]]
            nbytes = first.nbytes * shape.numel() // max(first.count, 1)
            return Stored(
                tuple(shape), first.format, nbytes, lambda part=WHOLE: convert(False)[target][part]
            )

        return {target: stored(target, hollow.shape) for target, hollow in convert(True).items()}


def split_stack(values: Values, keys: list[list[str]]) -> list[tuple[str, Any]]:
    rows, matrices = values.shape[1] // len(keys[0]), []
    for index, expert_keys in enumerate(keys):
        expert = take(values, 0, index)
        for place, key in enumerate(expert_keys):
            matrices.append((key, take(expert, 0, slice(place * rows, (place + 1) * rows))))
    return matrices


def _stacked(name: str, keys: list[list[str]], left: dict[str, Stored], source: str) -> Stored:
    """Takes a stack's matrices out of `left`."""
    if missing := [key for expert in keys for key in expert if key not in left]:
        raise ValueError(f"{source} lacks parts of {name}: {listed(missing)}")
    first = left[keys[0][0]]
    for key in (key for expert in keys for key in expert):
        part = left[key]
        if (part.shape, part.format) != (first.shape, first.format) or len(part.shape) != 2:
            raise ValueError(
                f"the parts of {name} differ in {source}: {key} is {part.format} "
                f"{list(part.shape)}, but {keys[0][0]} is {first.format} {list(first.shape)}"
            )
    experts = [[left.pop(key) for key in expert] for expert in keys]
    (rows, columns), format = first.shape, first.format
    if first.is_packed and len(keys[0]) > 1 and rows % FORMATS[format].block_rows:
        format = FORMATS[format].by_rows().name

    def read_expert(index: int) -> Values:
        parts = [part.read() for part in experts[index]]
        return concatenate(parts, 0) if len(parts) > 1 else parts[0]

    def read(part: slice = WHOLE) -> Values:
        run = range(len(experts))[part]
        return stack(len(run), lambda index: read_expert(run[index]))

    nbytes = sum(part.nbytes for expert in experts for part in expert)
    shape = (len(keys), rows * len(keys[0]), columns)
    return Stored(shape, format, nbytes, read)
