"""From a checkpoint's tensors to a model's parameters."""

import copy
import re
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from .shards import Readers, listed

# Buffers that older checkpoints stored, and that are computed from the configuration.
_OBSOLETE = (r"rotary_emb\.inv_freq$", r"\.position_ids$")


def converted(
    model: Any, readers: Readers, aliases: Iterable[list[str]], source: str
) -> Iterator[tuple[str, Tensor]]:
    """The checkpoint under the model's names, by transformers' own renamings and mergings."""
    from transformers import core_model_loading as rules
    from transformers.conversion_mapping import get_model_conversion_mapping

    mapping = get_model_conversion_mapping(model)
    renamings = [rule for rule in mapping if isinstance(rule, rules.WeightRenaming)]
    converters = [rule for rule in mapping if isinstance(rule, rules.WeightConverter)]
    by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
    ignored = [*_OBSOLETE, *(model._keys_to_ignore_on_load_unexpected or ())]
    slots, prefix = model.state_dict(), model.base_model_prefix

    plain: Readers = {}
    merged: dict[str, Any] = {}
    unexpected = []
    for key in sorted(readers, key=rules.dot_natural_key):  # experts in numerical order
        name, pattern = rules.rename_source_key(key, renamings, converters, prefix, slots)
        if name not in slots and key in slots:
            name, pattern = key, None
        if name not in slots or name in plain:
            unexpected += [] if any(re.search(p, name) for p in ignored) else [key]
        elif pattern is None:
            plain[name] = readers[key]
        else:
            if name not in merged:
                merged[name] = copy.deepcopy(by_pattern[pattern])
            # A stack is merged in order, so a gap in its numbering would shift later experts.
            place = len(merged[name].collected_tensors.get(pattern, ()))
            if "*" in pattern and str(place) != re.findall(r"\.(\d+)\.", key)[-1]:
                raise ValueError(f"{source} lacks parts of {name}: the one before {key}")
            merged[name].add_tensor(name, key, pattern, readers[key])
    if unexpected:
        raise ValueError(
            f"{source} holds {listed(unexpected)}, which its config.json has no place for"
        )

    for names in aliases:
        first, *copies = [name for name in names if name in plain] or [""]
        for name in copies:
            if not torch.equal(plain.pop(name)(), plain[first]()):
                raise ValueError(
                    f"{source} ties {name} to {first}, but they differ; "
                    "set tie_word_embeddings to false in its config.json"
                )

    for name, read in plain.items():
        yield name, read()
    for name, converter in merged.items():
        try:
            results = converter.convert(name, model=model, config=model.config)
        except (RuntimeError, ValueError) as error:
            raise ValueError(f"{source} lacks parts of {name}, or they differ in shape") from error
        while results:
            target, values = results.popitem()
            yield target, values[0] if isinstance(values, list) else values
