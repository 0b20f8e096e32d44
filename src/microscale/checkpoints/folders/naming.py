"""Between a folder's tensor names and a model's, by transformers' own renamings and mergings."""

import functools
import re
from typing import Any, NamedTuple

from torch import Tensor

from ...models.layers import is_experts, owner_of
from ..checkpoint import AnyTensor
from ..values import take

# What the matrices of a stack are called where each expert is stored by itself.
_SPELLINGS = (
    {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)},
    {"gate_up_proj": ("w1", "w3"), "down_proj": ("w2",)},
)
EXPERT_KEY = re.compile(r"(?P<experts>.+)\.(?P<expert>\d+)\.(?P<matrix>\w+)\.weight")


class Location(NamedTuple):
    """One of a model's tensors, or one expert's matrix in a stack."""

    name: str
    expert: int | None = None
    matrix: int = 0  # which of the expert's matrices: the gate's is 0, and up's is 1
    matrices: int = 1


class KeyMap:
    def __init__(self, skeleton: Any, prefixes: dict[str, str] | None = None) -> None:
        """`prefixes` map how names begin in the model to how they begin in the folder."""
        from transformers import core_model_loading as rules
        from transformers.conversion_mapping import get_model_conversion_mapping

        mapping = get_model_conversion_mapping(skeleton)
        self._skeleton, self._rules, self._slots = skeleton, rules, skeleton.state_dict()
        self._prefixes = prefixes or {}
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
        own = name if name in self._prefixes else name[: name.find(".") + 1]
        return self._prefixes.get(own, own) + name.removeprefix(own)

    def key(self, name: str) -> str:
        """The name that the model's publisher would store this tensor under, as it is."""
        key = self._in_file(name)
        return key if self._in_model(key) == (name, None) else name

    def can_split(self, name: str) -> bool:
        """Whether this is a stack of experts that can be stored one by one."""
        module, attribute = owner_of(self._skeleton, name)
        if (
            not is_experts(module)
            or attribute not in _SPELLINGS[0]
            or not hasattr(module, "gate_up_proj")
        ):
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

    def place(self, key: str) -> Location | None:
        """Where the model keeps what a folder or a trainer calls `key`, if anywhere."""
        if key in self._slots:
            return Location(key)
        if (match := EXPERT_KEY.fullmatch(key)) and (found := self._stack_of(match)):
            (name, matrices), expert = found, int(match["expert"])
            place = Location(name, expert, matrices.index(match["matrix"]), len(matrices))
            return place if expert < len(self._slots[name]) else None
        name, pattern = self._in_model(key)
        return Location(name) if name in self._slots and pattern is None else None

    def matrices(self, name: str, values: AnyTensor) -> list[tuple[str, Any]]:
        """The tensor under its key, or each expert's matrices under theirs."""
        keys = self.expert_keys(name, always=not isinstance(values, Tensor))
        return [(self.key(name), values)] if keys is None else split_stack(values, keys)

    def _stack_of(self, match: re.Match[str]) -> tuple[str, tuple[str, ...]] | None:
        """The stack that an expert's matrix is in, and what each expert's matrices are called."""
        for spelling in _SPELLINGS:
            for attribute, matrices in spelling.items():
                if match["matrix"] in matrices:
                    name, _ = self._in_model(f"{match['experts']}.{attribute}")
                    if name in self._slots and self.can_split(name):
                        return name, matrices
        return None


def split_stack(values: AnyTensor, keys: list[list[str]]) -> list[tuple[str, Any]]:
    rows, matrices = values.shape[1] // len(keys[0]), []
    for index, expert_keys in enumerate(keys):
        expert = take(values, 0, index)
        for place, key in enumerate(expert_keys):
            matrices.append((key, take(expert, 0, slice(place * rows, (place + 1) * rows))))
    return matrices
