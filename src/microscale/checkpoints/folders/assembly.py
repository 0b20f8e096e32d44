"""A folder's tensors, joined and converted into the model's own."""

import copy
import functools
import re
import warnings
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ...display import listed
from ...formats import FORMATS
from ...transformers_private import ignorable_keys
from ..checkpoint import WHOLE, AnyTensor, LazyTensor
from ..values import concatenate, stack
from .naming import EXPERT_KEY, KeyMap

# Buffers that older checkpoints stored, and that are computed from the configuration.
_OBSOLETE = (
    r"rotary_emb\.(inv_freq|cos_cached|sin_cached)$",
    r"\.position_ids$",
    r"\.attn\.masked_bias$",
)
_LAYER = re.compile(r"(?P<layers>.+?)\.(?P<index>\d{1,9})\.")


def _stacked(
    name: str, keys: list[list[str]], left: dict[str, LazyTensor], source: str
) -> LazyTensor:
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

    def read_expert(index: int) -> AnyTensor:
        parts = [part.read() for part in experts[index]]
        return concatenate(parts, 0) if len(parts) > 1 else parts[0]

    def read(part: slice = WHOLE) -> AnyTensor:
        run = range(len(experts))[part]
        return stack(len(run), lambda index: read_expert(run[index]))

    nbytes = sum(part.nbytes for expert in experts for part in expert)
    shape = (len(keys), rows * len(keys[0]), columns)
    return LazyTensor(shape, format, nbytes, read)


class Assembly(KeyMap):
    def to_model(
        self, tensors: dict[str, LazyTensor], settings: dict[str, Any], source: str
    ) -> tuple[dict[str, LazyTensor], dict[str, LazyTensor]]:
        """A folder's tensors under the model's names, and by their keys those that it never runs.

        One that the model might need, but has no place for, is an error.
        """
        left, named, extra = dict(tensors), {}, {}
        merged: dict[str, list[tuple[str, str]]] = {}
        for key in sorted(tensors, key=self._rules.dot_natural_key):  # experts in numerical order
            if key not in left:
                continue
            name, pattern = self._in_model(key)
            if (found := self._find_stack(key, len(tensors))) and found[0] not in named:
                named[found[0]] = _stacked(*found, left, source)
            elif name not in self._slots or name in named:
                extra[key] = name
            elif pattern is None:
                named[name] = left.pop(key)
            else:
                merged.setdefault(name, []).append((key, pattern))
        self._check_unused(extra, settings, source)
        for name, parts in merged.items():
            named |= self._converted(name, parts, tensors, source)
        return named, {key: tensors[key] for key in extra}

    def find_prefixes(self, keys: Iterable[str]) -> dict[str, str]:
        """Maps how a text model's names begin to how its keys begin in a multimodal folder."""
        prefixes: dict[str, str] = {}
        for key in keys:
            name, pattern = self._in_model(key)
            if name in self._slots and pattern is None:
                root, _, own = self._in_file(name).partition(".")
                # A key that follows no such rule is kept whole.
                is_regular = key.endswith(f".{own}")
                stored = key.removesuffix(own)
                if not is_regular or prefixes.setdefault(f"{root}.", stored) != stored:
                    prefixes[self._in_file(name)] = key
        return prefixes

    def _check_unused(self, extra: dict[str, str], settings: dict[str, Any], source: str) -> None:
        """`extra` has the model's name for each key that fills no slot."""
        ignored = [*_OBSOLETE, *ignorable_keys(self._skeleton)]
        mtp = self._mtp_layers(extra.values(), settings)
        unknown = {
            key: name
            for key, name in extra.items()
            if not name.startswith(mtp) and not any(re.search(p, name) for p in ignored)
        }
        if needed := [key for key, name in unknown.items() if not self._stands_apart(name)]:
            raise ValueError(
                f"{source} holds {listed(needed)}, which its config.json has no place for"
            )
        if unknown:
            warnings.warn(
                f"a {type(self._skeleton).__name__} does not use {listed(unknown)} of {source}",
                stacklevel=1,
            )

    def _mtp_layers(self, names: Iterable[str], settings: dict[str, Any]) -> tuple[str, ...]:
        """The prefixes of multi-token prediction layers, which are numbered after the last one."""
        text = settings.get("text_config") or settings
        declared = text.get("num_nextn_predict_layers") or text.get("num_mtp_layers")
        first = getattr(self._skeleton.config.get_text_config(), "num_hidden_layers", 0)
        end = first + (declared if isinstance(declared, int) else 0)
        layers = {
            match[0]
            for name in names
            if (match := _LAYER.match(name)) and int(match["index"]) >= first
            if int(match["index"]) < end or name[match.end() :].startswith("eh_proj.")
        }
        return tuple(layers)

    def _stands_apart(self, name: str) -> bool:
        """Whether this is in a whole module beside the model, such as a value head.

        A further parameter of one of the model's own modules or layers would change its output.
        """
        path, base = name.split("."), self._skeleton.base_model_prefix
        parents = [self._skeleton, self._skeleton.base_model]
        path = path[1:] if path[0] == base else path
        return len(path) > 1 and not any(hasattr(parent, path[0]) for parent in parents)

    def _find_stack(self, key: str, most: int) -> tuple[str, list[list[str]]] | None:
        """If `key` is one expert's matrix: the stack's name, and every key of that stack."""
        if not (match := EXPERT_KEY.fullmatch(key)) or not (found := self._stack_of(match)):
            return None
        name, matrices = found
        if len(self._slots[name]) > max(most, 4096):
            raise ValueError(f"{name} claims more experts than there are tensors")
        return name, self._keys(name, match["experts"], matrices)

    def _converted(
        self, name: str, parts: list[tuple[str, str]], tensors: dict[str, LazyTensor], source: str
    ) -> dict[str, LazyTensor]:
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

        def stored(target: str, shape: torch.Size) -> LazyTensor:
            first = tensors[parts[0][0]]
            nbytes = first.nbytes * shape.numel() // max(first.count, 1)
            return LazyTensor(
                tuple(shape), first.format, nbytes, lambda part=WHOLE: convert(False)[target][part]
            )

        return {target: stored(target, hollow.shape) for target, hollow in convert(True).items()}
