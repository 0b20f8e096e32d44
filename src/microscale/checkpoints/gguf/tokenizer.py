"""Converts between a tokenizer and GGUF's metadata. Keys here omit the "tokenizer.ggml." prefix."""

import itertools
import json
import re
import tempfile
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gguf import TokenType

from ...display import listed
from ..checkpoint import Vocabulary
from .pre_tokenizers import BY_NAME, Rule, name_for, steps_of

_SPACE = "\u2581"  # SentencePiece writes a space as this character.
_SPECIAL = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
STOP_KEYS = ("eos_token_id", "eot_token_id", "eom_token_id")
_REPLACE_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}
# Gemma's tokenizer also splits at spaces, though it has just replaced them all.
_GEMMA_STEPS = [
    _REPLACE_SPACES,
    {
        "type": "Split",
        "pattern": {"String": " "},
        "behavior": "MergedWithPrevious",
        "invert": False,
    },
]


def to_metadata(
    vocabulary: Vocabulary, size: int, stop_ids: list[int], source: str
) -> tuple[dict[str, Any], Any]:
    """Returns the metadata for a model with `size` embeddings, and the chat template or None."""
    tokenizer = vocabulary.load()
    refusal = f"GGUF cannot express the tokenizer of {source}"
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise ValueError(f"{refusal}: it is not one of the tokenizers library")
    description = json.loads(tokenizer.backend_tokenizer.to_str())
    with tempfile.TemporaryDirectory() as name:
        # Some transformers classes override the published pre-tokenizer, so read the file itself.
        vocabulary.save(Path(name))
        if (published := Path(name) / "tokenizer.json").is_file():
            own = json.loads(published.read_bytes())
            description |= {key: own.get(key) for key in ("normalizer", "pre_tokenizer")}
    model, added = description["model"], description["added_tokens"]
    if model["type"] != "BPE" or model["continuing_subword_prefix"] or model["end_of_word_suffix"]:
        raise ValueError(f"{refusal}: it is {model['type']}, not byte-level or SentencePiece BPE")
    if odd := [t["content"] for t in added if t["lstrip"] or t["rstrip"] or t["single_word"]]:
        warnings.warn(
            f"GGUF cannot mark {listed(odd)} in {source} as lstrip, rstrip or single_word, so the "
            "text around those tokens may get other ids",
            stacklevel=1,
        )

    by_id = {index: token for token, index in model["vocab"].items()}
    by_id |= {token["id"]: token["content"] for token in added}
    if max(by_id) >= size:
        raise ValueError(f"{source} has the token id {max(by_id)}, but only {size} embeddings")
    tokens = [by_id.get(index, f"[PAD{index}]") for index in range(size)]
    kinds = [TokenType.NORMAL if index in by_id else TokenType.UNUSED for index in range(size)]
    for token in added:
        is_control = token["special"] or re.fullmatch(r"<\|.*\|>", token["content"])
        kinds[token["id"]] = TokenType.CONTROL if is_control else TokenType.USER_DEFINED

    merges = [" ".join(pair) for pair in model["merges"]]
    if model["byte_fallback"]:
        metadata = _sentencepiece(description, tokens, kinds, merges, refusal)
    elif pre := name_for(description):
        metadata = {"model": "gpt2", "pre": pre, "merges": merges}
    else:
        raise ValueError(f"{refusal}: microscale knows no name for the way it cuts text into words")
    metadata |= {"tokens": tokens, "token_type": [int(kind) for kind in kinds]}
    return metadata | _special_tokens(tokenizer, stop_ids, refusal), tokenizer.chat_template


def _sentencepiece(
    description: dict[str, Any],
    tokens: list[str],
    kinds: list[TokenType],
    merges: list[str],
    refusal: str,
) -> dict[str, Any]:
    for index, token in enumerate(tokens):
        if re.fullmatch("<0x[0-9A-F]{2}>", token):
            kinds[index] = TokenType.BYTE
        elif token == description["model"]["unk_token"]:
            kinds[index] = TokenType.UNKNOWN
    steps = steps_of(description["normalizer"]) + steps_of(description["pre_tokenizer"])
    if steps == _GEMMA_STEPS:
        # llama.cpp's gemma4 follows the merges themselves, but never across a line's end.
        if any("\n" in merge and merge.strip("\n ") for merge in merges):
            raise ValueError(f"{refusal}: it merges line breaks with other characters")
        return {"model": "gemma4", "merges": merges, "add_space_prefix": False}
    if steps in ([_REPLACE_SPACES], [{"type": "Prepend", "prepend": _SPACE}, _REPLACE_SPACES]):
        has_prefix = len(steps) == 2
    elif [(step["type"], step.get("split")) for step in steps] == [("Metaspace", False)]:
        has_prefix = steps[0]["prepend_scheme"] != "never"
    else:
        raise ValueError(f"{refusal}: it changes text in a way that SentencePiece does not")

    # llama.cpp merges the highest-scoring token first, so scores follow the order of the merges.
    ranks: dict[str, int] = {}
    for pair in description["model"]["merges"]:
        ranks.setdefault("".join(pair), len(ranks))
    scores = [-float(ranks.get(token, len(ranks))) for token in tokens]
    return {"model": "llama", "pre": "default", "scores": scores, "add_space_prefix": has_prefix}


def _special_tokens(tokenizer: Any, stop_ids: list[int], refusal: str) -> dict[str, Any]:
    ids = {f"{key}_token_id": getattr(tokenizer, f"{n}_token_id") for n, key in _SPECIAL.items()}
    stops = [i for i in dict.fromkeys([ids["eos_token_id"], *stop_ids]) if i is not None]
    ids |= dict(zip(STOP_KEYS, stops, strict=False))
    bare, full = (tokenizer.encode("a", add_special_tokens=flag) for flag in (False, True))
    for bos, eos in itertools.product((False, True), repeat=2):
        if full == [ids["bos_token_id"]] * bos + bare + [ids["eos_token_id"]] * eos:
            given = {key: index for key, index in ids.items() if index is not None}
            return given | {"add_bos_token": bos, "add_eos_token": eos}
    raise ValueError(f"{refusal}: it puts other tokens than its bos and eos around a text")


def with_special_ids(metadata: dict[str, Any]) -> dict[str, Any]:
    """Drops out-of-range special token ids and adds SentencePiece's defaults, as llama.cpp does."""
    if not isinstance(tokens := metadata.get("tokens"), list):
        return metadata
    defaults = {"unknown_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    return (defaults if metadata.get("model") == "llama" else {}) | {
        key: value
        for key, value in metadata.items()
        if not key.endswith("_token_id") or (isinstance(value, int) and 0 <= value < len(tokens))
    }


@dataclass(frozen=True)
class GgufVocabulary:
    metadata: dict[str, Any]
    chat_template: Any
    source: str

    def save(self, folder: Path) -> None:
        self.load().save_pretrained(folder)

    def load(self) -> Any:
        kind, name = self.metadata.get("model"), self.metadata.get("pre")
        rule = BY_NAME.get(str(name))
        if kind not in ("llama", "gemma4") and (kind != "gpt2" or rule is None):
            raise ValueError(
                f"{self.source} has a {kind!r} tokenizer with the pre-tokenizer {name!r}, which "
                "microscale cannot map; use the original model's tokenizer"
            )
        try:
            return self._build(rule if kind == "gpt2" else None)
        except Exception as error:  # The tokenizers library raises bare Exceptions.
            raise ValueError(f"{self.source} has a damaged tokenizer: {error!r}") from error

    def _build(self, rule: Rule | None) -> Any:
        from tokenizers import AddedToken, processors
        from transformers import PreTrainedTokenizerFast

        metadata, tokens = self.metadata, list(self.metadata["tokens"])
        kinds = metadata.get("token_type") or [TokenType.NORMAL] * len(tokens)
        last_named = max(metadata.get(f"{key}_token_id", -1) for key in _SPECIAL.values())
        while len(tokens) - 1 > last_named and kinds[len(tokens) - 1] == TokenType.UNUSED:
            tokens.pop()
        ids = {token: index for index, token in reversed(list(enumerate(tokens)))}
        if rule:
            backend = self._byte_level(ids, rule)
        else:
            backend = (self._gemma if metadata["model"] == "gemma4" else self._scored)(ids, kinds)
        special = (TokenType.CONTROL, TokenType.UNKNOWN)
        backend.add_tokens(
            [
                AddedToken(token, special=kind in special, normalized=False)
                for token, kind in zip(tokens, kinds, strict=False)
                if kind in (*special, TokenType.USER_DEFINED)
            ]
        )
        named = {
            f"{own}_token": tokens[metadata[f"{key}_token_id"]]
            for own, key in _SPECIAL.items()
            if f"{key}_token_id" in metadata
        }
        adds_bos = rule is None or rule.name in ("llama-bpe", "tekken")  # llama.cpp's default.
        first = [named["bos_token"]] if metadata.get("add_bos_token", adds_bos) else []
        last = [named["eos_token"]] if metadata.get("add_eos_token") else []
        backend.post_processor = processors.TemplateProcessing(
            single=[*first, "$A", *last],
            pair=[*first, "$A", *last, *first, "$B", *last],
            special_tokens=[(token, ids[token]) for token in {*first, *last}],
        )
        return PreTrainedTokenizerFast(
            tokenizer_object=backend, chat_template=self.chat_template, **named
        )

    def _merges(self) -> list[Any]:
        return [tuple(merge.split(" ", 1)) for merge in self.metadata.get("merges", ())]

    def _byte_level(self, ids: dict[str, int], rule: Rule) -> Any:
        from tokenizers import Tokenizer, decoders, models, normalizers

        backend = Tokenizer(models.BPE(ids, self._merges(), ignore_merges=rule.ignore_merges))
        backend.pre_tokenizer, backend.decoder = rule.build(), decoders.ByteLevel()
        if rule.uses_nfc:
            backend.normalizer = normalizers.NFC()
        return backend

    def _gemma(self, ids: dict[str, int], kinds: list[int]) -> Any:
        from tokenizers import normalizers, pre_tokenizers

        backend = _with_byte_fallback(ids, kinds, self._merges(), has_prefix=False)
        backend.normalizer = normalizers.Replace(" ", _SPACE)
        backend.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
        return backend

    def _scored(self, ids: dict[str, int], kinds: list[int]) -> Any:
        from tokenizers import pre_tokenizers

        scores = self.metadata["scores"]
        words = [token for token, index in ids.items() if kinds[index] == TokenType.NORMAL]
        merges = [
            (word[:cut], word[cut:])
            for word in sorted(words, key=lambda word: (-scores[ids[word]], ids[word]))
            for cut in range(1, len(word))
            if word[:cut] in ids and word[cut:] in ids
        ]
        has_prefix = self.metadata.get("add_space_prefix", True)
        backend = _with_byte_fallback(ids, kinds, merges, has_prefix)
        scheme = "first" if has_prefix else "never"
        backend.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE, scheme, split=False)
        return backend


def _with_byte_fallback(
    ids: dict[str, int], kinds: list[int], merges: list[Any], has_prefix: bool
) -> Any:
    from tokenizers import Tokenizer, decoders, models

    unknown = next((t for t, index in ids.items() if kinds[index] == TokenType.UNKNOWN), None)
    model = models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
    backend = Tokenizer(model)
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence(steps + [decoders.Strip(" ", left=1)] * has_prefix)
    return backend
