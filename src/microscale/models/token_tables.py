"""A tokenizer's table of token ids, from the tokenizer, from GGUF metadata or from a folder.

A folder's files are read as JSON, since building a tokenizer can take longer than loading a model.
"""

import contextlib
import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ..transformers_private import commit_hash

_STOP_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")


class TokenTable(NamedTuple):
    ids: Mapping[str, int]
    stops: list[Any]  # the id for each of _STOP_ROLES, or None where the tokenizer declares none
    pad: Any


def from_tokenizer(tokenizer: Any) -> TokenTable | None:
    if not hasattr(tokenizer, "get_vocab"):
        return None
    stops = [getattr(tokenizer, f"{role}_token_id", None) for role in _STOP_ROLES]
    return TokenTable(tokenizer.get_vocab(), stops, getattr(tokenizer, "pad_token_id", None))


def from_gguf(metadata: Mapping[str, Any]) -> TokenTable:
    """Reads GGUF metadata whose keys have had the prefix "tokenizer.ggml." removed."""
    tokens = metadata["tokens"] if isinstance(metadata["tokens"], Iterable) else ()
    ids = {text: index for index, text in enumerate(tokens) if isinstance(text, str)}
    stops = [metadata.get(f"{role}_token_id") for role in _STOP_ROLES]
    return TokenTable(ids, stops, metadata.get("padding_token_id"))


def from_folder(folder: Path) -> TokenTable | None:
    """Reads a folder's tokenizer files. Returns None if it has none."""
    settings = read_json(folder / "tokenizer_config.json")
    added = settings.get("added_tokens_decoder")
    legacy = read_json(folder / "special_tokens_map.json")
    settings = settings | legacy if added is None else legacy | settings  # transformers' precedence
    description = _read_text(folder / "tokenizer.json")
    ids = _member(description, "vocab") or read_json(folder / "vocab.json")
    if isinstance(ids, list):  # Unigram has pairs of text and score
        ids = {text: index for index, (text, _) in enumerate(ids)}
    ids |= read_json(folder / "added_tokens.json")
    ids |= {token["content"]: int(index) for index, token in (added or {}).items()}
    ids |= {token["content"]: token["id"] for token in _member(description, "added_tokens") or ()}

    def id_of(role: str) -> int | None:
        token = settings.get(f"{role}_token")
        return ids.get(token["content"] if isinstance(token, dict) else token)

    if id_of("eos") is None and not description and any(folder.glob("*.model")):
        from transformers import AutoTokenizer  # only SentencePiece's own file has the ids

        return from_tokenizer(AutoTokenizer.from_pretrained(folder, trust_remote_code=False))
    return TokenTable(ids, list(map(id_of, _STOP_ROLES)), id_of("pad")) if ids else None


def find_folder(config: Any) -> Path | None:
    """Returns a model's local folder or its snapshot in the Hub cache, without downloading."""
    from huggingface_hub import try_to_load_from_cache

    if name := getattr(config, "name_or_path", None):
        with contextlib.suppress(ValueError, OSError):  # it is neither a path nor a Hub name
            if Path(name).expanduser().is_dir():
                return Path(name).expanduser()
            revision = commit_hash(config)
            found = try_to_load_from_cache(name, "config.json", revision=revision)
            return Path(found).parent if isinstance(found, str) else None
    return None


def read_json(path: Path) -> Any:
    """Parses a JSON file, or returns {} if the file is missing or empty."""
    return json.loads(_read_text(path) or "{}")


def _read_text(path: Path) -> str:
    return path.read_text("utf-8-sig") if path.is_file() else ""


def _member(text: str, key: str) -> Any:
    """Parses only the value of `key` in tokenizer.json, which skips its large list of merges."""
    found = re.search(rf'"{key}"\s*:\s*(?=[\[{{])', text)
    return found and json.JSONDecoder().raw_decode(text, found.end())[0]
