"""Finds a model's pad and stop tokens. Generation stops wherever transformers or llama.cpp would.

Ids that generation_config lacks are kept in an attribute of the model, so saving is unaffected.
"""

import re
import warnings
from collections.abc import Set
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from . import token_tables
from .token_tables import TokenTable, find_folder, read_json

# llama.cpp ends generation at any token with one of these texts, whatever the metadata says.
_END_OF_GENERATION = (
    *("</s>", "<eos>", "[EOS]", "<|endoftext|>", "<|end_of_text|>", "<EOT>", "_<EOT>", "[EOT]"),
    *("<|im_end|>", "<|ifm|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|end|>", "[e~["),
    *("<end_of_turn>", "<turn|>", "<|tool_response>", "<end_of_utterance>"),
    *("<|return|>", "<|call|>", "<|calls|>", "<|flush|>"),
    "<\uff5cend\u2581of\u2581sentence\uff5c>",  # DeepSeek's
    # Fill-in-the-middle padding, and the marks that begin another repository or file.
    *("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"),
    *("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>", "<|file_sep|>"),
    "<|plamo:file_separator|>",
)
# Each entry is (token, others): the token does not stop generation if the vocabulary also has
# every token in `others`.
_EXCEPTIONS = (
    ("<|end|>", {"<|return|>", "<|call|>"}),  # gpt-oss ends each message of a turn with <|end|>
    ("<|end|>", {"<|flush|>", "<|calls|>"}),  # Solar Open also ends each message with <|end|>
    ("</s>", {"<|tool_response>"}),  # in Gemma 4, </s> is an HTML tag
    ("</s>", {"<|plamo:eos|>"}),
)
_SPECIAL = re.compile(r"<.{2,}>|\[[A-Z_/]{3,}\]")
_KEY = "_microscale_special_tokens"


@dataclass(frozen=True)
class _Remembered:
    listed: frozenset[int]  # generation_config's original EOS ids, which a program may remove
    stops: frozenset[int] = frozenset()
    pads: frozenset[int] = frozenset()
    has_tokenizer: bool = False


def own_stop_ids(model: Any) -> set[int]:
    known = cache_special_tokens(model)
    return _generation_ids(model, "eos_token_id") | (known.stops - known.listed)


def pad_ids(model: Any) -> set[int]:
    return configured_ids(model, "pad_token_id") | cache_special_tokens(model).pads


def id_set(name: str, ids: Any) -> set[int]:
    """Converts None, one id or a collection of ids to a set."""
    ids = list(ids) if isinstance(ids, Set) else ids
    try:
        return set() if ids is None else set(torch.as_tensor(ids).flatten().tolist())
    except (TypeError, RuntimeError, ValueError):
        raise ValueError(f"{name} is {ids!r}, but must be token ids") from None


def configured_ids(model: Any, key: str) -> set[int]:
    """Returns the ids under `key` in generation_config, the config and the text config."""
    ids = _generation_ids(model, key)
    for config in (model.config, model.config.get_text_config()):
        ids |= id_set(f"the model's {key}", getattr(config, key, None))
    return ids


def _generation_ids(model: Any, key: str) -> set[int]:
    generation = getattr(model, "generation_config", None)
    return id_set(f"the model's {key}", getattr(generation, key, None))


def cache_special_tokens(
    model: Any, table: TokenTable | None = None, folder: Path | None = None
) -> _Remembered:
    """Reads the special tokens and caches them on the model, so its folder may be deleted later.

    `table` replaces the folder's tokenizer. Until a tokenizer is found, each call looks again,
    since a tokenizer is often downloaded after its model.
    """
    known: _Remembered | None = getattr(model, _KEY, None)
    if known is not None and known.has_tokenizer and table is None:
        return known
    folder = folder or find_folder(getattr(model, "config", None))
    is_first, known = known is None, known or _Remembered(frozenset())
    try:
        known = _read_configs(model, folder) if is_first else known
        table = table or (token_tables.from_folder(folder) if folder else None)
    except Exception as error:  # a damaged tokenizer must not keep the weights from loading
        warnings.warn(
            f"cannot read the stop tokens of {folder or 'the model'} ({error!r}), so an answer "
            "may run past its end; mend the file, or pass stop_token_ids",
            stacklevel=1,
        )
        table = table or TokenTable({}, [], None)
    if table is not None:
        pads = frozenset([table.pad] if isinstance(table.pad, int) else [])
        stops = _trusted(known, table) | end_of_generation(table)
        known = replace(known, stops=stops, pads=pads, has_tokenizer=True)
    vars(model)[_KEY] = known
    return known


def _trusted(known: _Remembered, table: TokenTable) -> frozenset[int]:
    """Filters config.json's EOS ids, which may be leftover defaults that name ordinary words.

    transformers and llama.cpp use them only as a last resort. So if other sources give a stop
    token, only the ids that look like special tokens are kept.
    """
    has_declared_stop = any(isinstance(index, int) for index in table.stops)
    if not known.stops - known.listed or not known.listed or not has_declared_stop:
        return known.stops
    return known.stops & {index for text, index in table.ids.items() if _SPECIAL.fullmatch(text)}


def inherit_special_tokens(model: Any, original: Any) -> None:
    """Copies the original's special tokens, which may no longer be readable from its folder."""
    vars(model)[_KEY] = cache_special_tokens(original)


def _read_configs(model: Any, folder: Path | None) -> _Remembered:
    """Reads EOS ids from the files, since a program may have changed generation_config."""
    listed, stops = _generation_ids(model, "eos_token_id"), set[int]()
    if folder is not None:
        if generation := read_json(folder / "generation_config.json"):
            listed = id_set("eos_token_id", generation.get("eos_token_id"))
        config = read_json(folder / "config.json")
        for settings in (config, config.get("text_config") or {}):
            stops |= id_set("eos_token_id", settings.get("eos_token_id"))
    return _Remembered(frozenset(listed), frozenset(stops))


def end_of_generation(table: TokenTable) -> set[int]:
    """Returns the ids of the tokens at which llama.cpp stops generating."""
    stops = {index for index in table.stops if isinstance(index, int)}
    stops |= {table.ids[text] for text in _END_OF_GENERATION if text in table.ids}
    for text, others in _EXCEPTIONS:
        if text in table.ids and others <= table.ids.keys():
            stops.discard(table.ids[text])
    return stops
