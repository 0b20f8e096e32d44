"""Reads a folder into a Checkpoint."""

import dataclasses
import functools
import re
import warnings
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import torch

from ...display import listed
from ...formats import FORMATS
from ...models.layers import from_moe_order, owner_of
from ...models.towers import detach_towers, in_tower, tower_names, whole_skeleton
from ...transformers_private import ignorable_keys
from ..carried import Carried
from ..checkpoint import ALL, AnyTensor, Checkpoint, LazyTensor
from ..provenance import of_folder
from ..raw_files import check_one_version
from ..skeleton import USUAL_LAYERS, add_towers, build_skeleton, check_layer_count, match_state_dict
from ..values import concatenate, stack
from .conversions import Converter
from .files import Folder
from .naming import EXPERT_KEY
from .quant_methods import check_settings, read_layout
from .shards import open_shards
from .texts import ADAPTER_FILE

# Older checkpoints stored these buffers, which are now computed from the configuration.
_OBSOLETE = (
    r"rotary_emb\.(inv_freq|cos_cached|sin_cached)$",
    r"\.position_ids$",
    r"\.attn\.masked_bias$",
)
# transformers knows the published keys of these text models only under their multimodal type.
_KEYS_OF = {"minimax_m3_vl_text": "minimax_m3_vl"}
_LAYER = re.compile(r"(?P<layers>.+?)\.(?P<index>\d{1,9})\.")


def open_folder(
    folder: Folder,
    dtype: torch.dtype | None,
    skeleton: Any = None,
    files: Sequence[Path] | None = None,
    before_download: Callable[[Any], None] | None = None,
) -> Checkpoint:
    """Opens a folder, and checks the configuration before any weight is downloaded.

    Pass `skeleton` (the meta-device model) and `files` (the shards) if you have them already.
    `before_download` is called with the skeleton, for the caller's own checks.
    """
    check_settings(folder)
    settings, shards = folder.settings(), None
    layers = settings.get("num_hidden_layers")
    if isinstance(layers, int) and layers > USUAL_LAYERS:
        shards = open_shards(folder, files)
        check_layer_count(layers, len(shards.tensors), folder.name)
    config, generation = folder.configs()
    is_own = skeleton is None
    skeleton = skeleton or build_skeleton(config, generation, folder.name, dtype)
    if before_download and folder.is_remote:
        before_download(skeleton)

    shards = shards or open_shards(folder, files)
    contents = read_layout(folder, shards)
    has_float64 = any(stored.format == "float64" for stored in contents.tensors.values())
    if is_own and skeleton.dtype == torch.float64 and not has_float64:
        skeleton = build_skeleton(config, generation, folder.name, torch.float32)
    if not is_own:
        add_towers(skeleton, config, folder.name)
    named, unused = _StateDictBuilder(skeleton).to_model(contents.tensors, settings, folder.name)
    towers = tower_names(skeleton)
    if whole_skeleton(skeleton) and not any(in_tower(name, towers) for name in named):
        detach_towers(skeleton)  # The folder holds only the text model that its config describes.
    tensors = match_state_dict(skeleton, named, folder.name)

    carried = Carried(unused, folder.texts, of_folder(folder.path), tuple(shards.files))
    carried = carried if unused else dataclasses.replace(carried, files=())
    left_out = "its config.json names code of its own" if "auto_map" in settings else None
    if (folder.path / ADAPTER_FILE).is_file():
        warnings.warn(
            f"{folder.name} also holds a peft adapter, which transformers would apply and "
            "microscale does not; attach it with peft, or merge it first",
            stacklevel=1,
        )
    check_one_version(folder.opened)
    vocabulary, opened = folder.vocabulary(), tuple(folder.opened)
    record, left_out = contents.record, contents.left_out or left_out
    return Checkpoint(folder.name, skeleton, tensors, record, vocabulary, carried, opened, left_out)


def _stacked(
    name: str, keys: list[list[str]], left: dict[str, LazyTensor], source: str
) -> LazyTensor:
    """Removes one stack's per-expert matrices from `left`, and returns them as [E, N, K]."""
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

    def read(part: slice = ALL) -> AnyTensor:
        chosen = experts[part]
        return stack(len(chosen), lambda e: concatenate([m.read() for m in chosen[e]], 0))

    nbytes = sum(part.nbytes for expert in experts for part in expert)
    shape = (len(keys), rows * len(keys[0]), columns)
    return LazyTensor(shape, format, nbytes, read, is_sliceable=True)


class _StateDictBuilder(Converter):
    """Renames, stacks and converts a folder's tensors into the model's state dict."""

    def __init__(self, skeleton: Any) -> None:
        from transformers.conversion_mapping import get_checkpoint_conversion_mapping

        other = _KEYS_OF.get(skeleton.config.model_type)
        super().__init__(skeleton, (other and get_checkpoint_conversion_mapping(other)) or ())

    def to_model(
        self, tensors: dict[str, LazyTensor], settings: dict[str, Any], source: str
    ) -> tuple[dict[str, LazyTensor], dict[str, LazyTensor]]:
        """Returns the model's tensors by state dict name, and the unused ones by folder key.

        Raises on a tensor that would affect the output but has no place in the model.
        """
        left, named, extra = dict(tensors), {}, {}
        merged: dict[str, list[tuple[str, str]]] = {}
        for key in sorted(tensors, key=self._rules.dot_natural_key):  # Sorts 2 before 10.
            if key not in left:
                continue
            name, pattern = self._in_model(key)
            if (found := self._find_stack(key, len(tensors))) and found[0] not in named:
                named[found[0]] = self._in_own_layout(found[0], _stacked(*found, left, source))
            elif name not in self._params or name in named:
                extra[key] = name
            elif pattern is None or (name == key and left[key].is_packed):  # Always [E, N, K].
                named[name] = left.pop(key)
            else:
                merged.setdefault(name, []).append((key, pattern))
        self._check_unused(extra, settings, source)
        for name, parts in merged.items():
            named |= self.converted(name, parts, tensors, source)
        return named, {key: tensors[key] for key in extra}

    def _check_unused(self, extra: dict[str, str], settings: dict[str, Any], source: str) -> None:
        """Raises or warns about unused tensors. `extra` maps their keys to state dict names."""
        ignored = [*_OBSOLETE, *ignorable_keys(self._skeleton)]
        mtp = self._mtp_layers(extra.values(), settings)
        unknown = {
            key: name
            for key, name in extra.items()
            if not name.startswith(mtp) and not any(re.search(p, name) for p in ignored)
        }
        if needed := [key for key, name in unknown.items() if not self._is_separate_module(name)]:
            raise ValueError(
                f"{source} holds {listed(needed)}, which its config.json has no place for"
            )
        if unknown:
            warnings.warn(
                f"a {type(self._skeleton).__name__} does not use {listed(unknown)} of {source}",
                stacklevel=1,
            )

    def _mtp_layers(self, names: Iterable[str], settings: dict[str, Any]) -> tuple[str, ...]:
        """Returns the prefixes of multi-token prediction layers, which follow the last layer."""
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

    def _is_separate_module(self, name: str) -> bool:
        """Whether this tensor is in a separate module beside the model, such as a value head.

        An extra parameter inside one of the model's own modules would change its output.
        """
        path, base = name.split("."), self._skeleton.base_model_prefix
        parents = [self._skeleton, self._skeleton.base_model]
        path = path[1:] if path[0] == base else path
        return len(path) > 1 and not any(hasattr(parent, path[0]) for parent in parents)

    def _in_own_layout(self, name: str, stored: LazyTensor) -> LazyTensor:
        """Rearranges a float stack [E, N, K] like the parameter, which Llama 4 transposes."""
        if stored.is_packed:
            return stored
        module, attribute = owner_of(self._skeleton, name)
        arranged = functools.partial(from_moe_order, experts=module, attribute=attribute)
        shape = arranged(torch.empty(stored.shape, device="meta")).shape
        return dataclasses.replace(stored.mapped(arranged), shape=tuple(shape))

    def _find_stack(self, key: str, most: int) -> tuple[str, list[list[str]]] | None:
        """If `key` is one expert's matrix, returns the stacked parameter's name and its keys."""
        if not (match := EXPERT_KEY.fullmatch(key)) or not (found := self._stack_of(match)):
            return None
        name, matrices = found
        if len(self._params[name]) > max(most, 4096):
            raise ValueError(f"{name} claims more experts than there are tensors")
        return name, self._keys(name, match["experts"], matrices)
