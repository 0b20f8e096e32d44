"""Maps a folder's keys to state dict names and back, by transformers' own conversion rules."""

import functools
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import Tensor

from ...models.experts import Llama4Block, bias_names, is_experts, layout_of
from ...models.layers import owner_of
from ...models.towers import name_prefixes, whole_skeleton
from ..checkpoint import ALL, AnyTensor
from ..values import unstack

# Folders that store each expert separately use one of these two sets of matrix names.
_MATRIX_NAMES = (
    {
        "gate_up_proj": ("gate_proj", "up_proj"),
        "up_proj": ("up_proj",),
        "down_proj": ("down_proj",),
    },
    {"gate_up_proj": ("w1", "w3"), "up_proj": ("w1",), "down_proj": ("w2",)},
)
# Reversing transformers' rules leaves these keys in a form that only transformers reads. Each row
# turns such a key into the one that the publisher, vLLM and SGLang use.
_CORRECTIONS = {
    "deepseek_v4": (
        (r"^model\.", ""),
        (r"^embed_tokens\.", "embed."),
        (r"^hc_head\.hc_", "hc_head_"),
        (r"\.attn\.norm\.", ".attn.kv_norm."),
    ),
    "kimi_k25": (
        (r"^language_model\.model\.blocks\.", "language_model.model.layers."),
        (r"^vision_tower\.encoder\.patch_embed\.", "vision_tower.patch_embed."),
        (r"^model\.mm_projector\.", "mm_projector."),
    ),
}
EXPERT_KEY = re.compile(r"(?P<experts>.+)\.(?P<expert>\d+)\.(?P<matrix>\w+)\.weight")


class Location(NamedTuple):
    """A state dict entry, or one matrix [N, K] of one expert within a stacked entry."""

    name: str
    expert: int | None = None
    matrix: int = 0  # Within gate_up_proj, the gate is matrix 0 and up is matrix 1.
    matrices: int = 1


def with_prefix(name: str, prefixes: dict[str, str]) -> str:
    """Replaces the first of the `prefixes` that `name` starts with."""
    old = next((prefix for prefix in prefixes if name.startswith(prefix)), None)
    return name if old is None else prefixes[old] + name.removeprefix(old)


class KeyMap:
    def __init__(self, skeleton: Any, more_rules: Iterable[Any] = ()) -> None:
        from transformers import core_model_loading as rules
        from transformers.conversion_mapping import get_model_conversion_mapping

        mapping = [*get_model_conversion_mapping(skeleton), *more_rules]
        self._skeleton, self._rules, self._params = skeleton, rules, skeleton.state_dict()
        self._renamings = [rule for rule in mapping if isinstance(rule, rules.WeightRenaming)]
        self._converters = [rule for rule in mapping if isinstance(rule, rules.WeightConverter)]
        # A text class with towers attached is stored as the multimodal class would be.
        whole = whole_skeleton(skeleton)
        self._whole = KeyMap(whole) if whole else None
        self._prefixes = name_prefixes(whole) if whole else {}

    def _in_model(self, key: str) -> tuple[str, str | None]:
        """Returns the state dict name for `key`, and the pattern of its converter if it has one."""
        if self._whole:
            name, pattern = self._whole._in_model(key)
            name = with_prefix(name, {theirs: own for own, theirs in self._prefixes.items()})
            if name in self._params:
                return name, pattern
        name, pattern = self._rules.rename_source_key(
            key, self._renamings, self._converters, self._skeleton.base_model_prefix, self._params
        )
        return (key, None) if name not in self._params and key in self._params else (name, pattern)

    @functools.cached_property
    def _reversed_renamings(self) -> list[Any]:
        from transformers.conversion_mapping import get_model_conversion_mapping

        mapping = get_model_conversion_mapping(self._skeleton, add_legacy=False)
        renamings = [rule for rule in mapping if isinstance(rule, self._rules.WeightRenaming)]
        optional = self._rules.PrefixChange  # Only some folders have the prefix that it removes.
        return [r.reverse_transform() for r in reversed(renamings) if not isinstance(r, optional)]

    def _in_file(self, name: str) -> str:
        if self._whole:
            return self._whole._in_file(with_prefix(name, self._prefixes))
        for rule in self._reversed_renamings:
            name = rule.rename_source_key(name)[0]
        for pattern, replacement in _CORRECTIONS.get(self._skeleton.config.model_type, ()):
            name = re.sub(pattern, replacement, name)
        return name

    def key(self, name: str) -> str:
        """Returns the key that the model's published checkpoint uses for this tensor."""
        return self._published.get(name) or with_prefix(name, self._prefixes)

    @functools.cached_property
    def _published(self) -> dict[str, str]:
        """Maps names to the keys that load as them.

        Some rules depend on the keys that came before, so a new reader sees them in file order.
        """
        order, reader = self._rules.dot_natural_key, KeyMap(self._skeleton)
        names = {self._in_file(name): name for name in sorted(self._params, key=order)}
        keys = sorted(names, key=order)
        return {names[key]: key for key in keys if reader._in_model(key) == (names[key], None)}

    def can_split(self, name: str) -> bool:
        """Whether this is a stack of experts that can be stored one by one."""
        module, attribute = owner_of(self._skeleton, name)
        if not is_experts(module) or attribute not in _MATRIX_NAMES[0]:
            return False
        layout = layout_of(module)
        # Of the transposed stacks, only Llama 4's have per-expert keys that engines know.
        is_known = not layout.transposed or layout.block_adapter is Llama4Block
        has_bias = any(hasattr(module, name) for name in bias_names(module))
        is_plain = is_known and not layout.is_interleaved and not has_bias
        return is_plain and attribute in layout.weights

    def expert_keys(self, name: str, always: bool) -> list[list[str]] | None:
        """Returns each expert's matrix keys, or None if the stack `name` is not stored per expert.

        With `always`, the keys are returned even if transformers could not load them.
        """
        if not self.can_split(name):
            return None
        module, _, attribute = name.rpartition(".")
        options = [(self._in_file(f"{module}.")[:-1], s[attribute]) for s in _MATRIX_NAMES]
        known = [o for o in options if self._in_model(f"{o[0]}.0.{o[1][0]}.weight")[0] == name]
        if not known and not always:
            return None
        return self._keys(name, *(known or options)[0])

    def _keys(self, name: str, experts: str, matrices: tuple[str, ...]) -> list[list[str]]:
        count = len(self._params[name])
        return [[f"{experts}.{e}.{matrix}.weight" for matrix in matrices] for e in range(count)]

    def locate(self, key: str) -> Location | None:
        """Returns where the model keeps the tensor that a folder or a trainer calls `key`."""
        if key in self._params:
            return Location(key)
        if (match := EXPERT_KEY.fullmatch(key)) and (found := self._stack_of(match)):
            (name, matrices), expert = found, int(match["expert"])
            location = Location(name, expert, matrices.index(match["matrix"]), len(matrices))
            return location if expert < len(self._params[name]) else None
        name, pattern = self._in_model(key)
        return Location(name) if name in self._params and pattern is None else None

    def matrices(self, name: str, values: AnyTensor, run: slice = ALL) -> list[tuple[str, Any]]:
        """Returns (key, tensor) pairs to store: the tensor itself, or each expert's matrices.

        `run` says which of a stack's experts `values` holds.
        """
        keys = self.expert_keys(name, always=not isinstance(values, Tensor))
        return [(self.key(name), values)] if keys is None else unstack(values, keys[run])

    def _stack_of(self, match: re.Match[str]) -> tuple[str, tuple[str, ...]] | None:
        """Returns the name of the stacked parameter for a matched key, and its matrices' names."""
        for names in _MATRIX_NAMES:
            for attribute, matrices in names.items():
                if match["matrix"] in matrices:
                    name, _ = self._in_model(f"{match['experts']}.{attribute}")
                    if name in self._params and self.can_split(name):
                        return name, matrices
        return None
