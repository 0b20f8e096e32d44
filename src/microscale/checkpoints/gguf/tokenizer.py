"""Converts between a tokenizer and GGUF's metadata. Keys here omit the "tokenizer.ggml." prefix.

GGUF identifies the pre-tokenizer by name, and a wrong name silently changes the tokens. So the name
is chosen from the tokenizer's own rules, never from the model's architecture.
"""

import itertools
import json
import re
import tempfile
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from gguf import TokenType

from ...display import listed
from ..checkpoint import Vocabulary

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEADER = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_QWEN2 = rf"{_CONTRACTION}|{_LEADER}\p{{L}}+|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"
_LLAMA3 = _QWEN2.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
_GPT4O = (
    rf"{_LEADER}{_UPPER}*{_LOWER}+{_CONTRACTION}?|{_LEADER}{_UPPER}+{_LOWER}*{_CONTRACTION}?"
    rf"|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"
)
_TEKKEN = _GPT4O.replace(f"{_CONTRACTION}?", "").replace(r"\p{N}{1,3}", r"\p{N}")
_SPACE = "\u2581"  # SentencePiece writes a space as this character.
_SPECIAL = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
STOP_KEYS = ("eos_token_id", "eot_token_id", "eom_token_id")


class _PreTokenizer(NamedTuple):
    name: str
    pattern: str | None = None  # None means GPT-2's regex.
    splits_digits: bool = False
    ignore_merges: bool = False  # If True, a word that is in the vocabulary skips the merges.
    uses_nfc: bool = False  # If True, text is normalized to NFC, which llama.cpp does not do.


# The first matching row is used, both for reading and for writing.
_PRE_TOKENIZERS = (
    _PreTokenizer("gpt-2"),
    _PreTokenizer("olmo", uses_nfc=True),
    _PreTokenizer("smollm", splits_digits=True),
    _PreTokenizer("qwen2", _QWEN2, uses_nfc=True),
    _PreTokenizer("qwen2", _QWEN2),
    _PreTokenizer("deepseek-r1-qwen", _QWEN2, uses_nfc=True),
    _PreTokenizer("llama-bpe", _LLAMA3, ignore_merges=True),
    _PreTokenizer("dbrx", _LLAMA3),
    _PreTokenizer("gpt-4o", _GPT4O, ignore_merges=True),
    _PreTokenizer("gpt-4o", _GPT4O),
    _PreTokenizer("tekken", _TEKKEN, ignore_merges=True),
)
# Pre-tokenizer rules, and the other names that llama.cpp has for each. We only read these names.
_ALIASES = {
    _PreTokenizer(
        "gpt-2"
    ): "phi-2 gigachat a.x-4.0 mellum mpt jais trillion granite-docling exaone4",
    _PreTokenizer(
        "smollm", splits_digits=True
    ): "refact starcoder command-r codeshell exaone minerva-7b",
    _PreTokenizer("qwen2", _QWEN2): "kormo f2llmv2 megrez stablelm2 hunyuan solar-open",
    _PreTokenizer("llama-bpe", _LLAMA3, ignore_merges=True): "llama3 llama-v3 falcon3 midm-2.0",
    _PreTokenizer("dbrx", _LLAMA3): "smaug-bpe",
    _PreTokenizer("gpt-4o", _GPT4O): "llama4 kanana2",
    _PreTokenizer("tekken", _TEKKEN, ignore_merges=True): "pixtral",
}
_BY_NAME = {name: rule for rule, names in _ALIASES.items() for name in names.split()}
_BY_NAME |= {rule.name: rule for rule in reversed(_PRE_TOKENIZERS)}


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

    if model["byte_fallback"]:
        metadata = _sentencepiece(description, tokens, kinds, refusal)
    else:
        merges = [" ".join(pair) for pair in model["merges"]]
        metadata = {
            "model": "gpt2",
            "pre": _pre_tokenizer_name(description, refusal),
            "merges": merges,
        }
    metadata |= {"tokens": tokens, "token_type": [int(kind) for kind in kinds]}
    return metadata | _special_tokens(tokenizer, stop_ids, refusal), tokenizer.chat_template


def _steps(stage: dict[str, Any] | None) -> list[dict[str, Any]]:
    if stage is None or stage["type"] != "Sequence":
        return [stage] if stage else []
    inner = stage.get("normalizers") or stage.get("pretokenizers") or []
    return [step for part in inner for step in _steps(part)]


def _pre_tokenizer_name(description: dict[str, Any], refusal: str) -> str:
    normalizers = [step["type"] for step in _steps(description["normalizer"])]
    *before, last = _steps(description["pre_tokenizer"]) or [{"type": None}]
    splits_digits = before == [{"type": "Digits", "individual_digits": True}]
    pattern = None
    if len(before) == 1 and before[0]["type"] == "Split":
        keeps_matches = (("Isolated", False), ("Removed", True))
        if (before[0]["behavior"], before[0]["invert"]) in keeps_matches:
            pattern = before[0]["pattern"].get("Regex")
    is_known = (
        normalizers in ([], ["NFC"])
        and (not before or splits_digits or pattern)
        and last["type"] == "ByteLevel"
        and not last["add_prefix_space"]
        and last.get("use_regex", True) == (pattern is None)
    )
    found = (pattern, splits_digits, description["model"]["ignore_merges"], bool(normalizers))
    for rule in _PRE_TOKENIZERS if is_known else ():
        if rule[1:] == found:
            return rule.name
    raise ValueError(f"{refusal}: microscale knows no name for the way it cuts text into words")


def _sentencepiece(
    description: dict[str, Any], tokens: list[str], kinds: list[TokenType], refusal: str
) -> dict[str, Any]:
    steps = _steps(description["normalizer"]) + _steps(description["pre_tokenizer"])
    replace = {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}
    if steps in ([replace], [{"type": "Prepend", "prepend": _SPACE}, replace]):
        has_prefix = len(steps) == 2
    elif [(step["type"], step.get("split")) for step in steps] == [("Metaspace", False)]:
        has_prefix = steps[0]["prepend_scheme"] != "never"
    else:
        raise ValueError(f"{refusal}: it changes text in a way that SentencePiece does not")

    # llama.cpp merges the highest-scoring token first, so scores follow the order of the merges.
    ranks: dict[str, int] = {}
    for pair in description["model"]["merges"]:
        ranks.setdefault("".join(pair), len(ranks))
    for index, token in enumerate(tokens):
        if re.fullmatch("<0x[0-9A-F]{2}>", token):
            kinds[index] = TokenType.BYTE
        elif token == description["model"]["unk_token"]:
            kinds[index] = TokenType.UNKNOWN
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
        rule = _BY_NAME.get(str(name))
        if kind != "llama" and (kind != "gpt2" or rule is None):
            raise ValueError(
                f"{self.source} has a {kind!r} tokenizer with the pre-tokenizer {name!r}, which "
                "microscale cannot map; use the original model's tokenizer"
            )
        try:
            return self._build(rule if kind == "gpt2" else None)
        except Exception as error:  # The tokenizers library raises bare Exceptions.
            raise ValueError(f"{self.source} has a damaged tokenizer: {error!r}") from error

    def _build(self, rule: _PreTokenizer | None) -> Any:
        from tokenizers import AddedToken, processors
        from transformers import PreTrainedTokenizerFast

        metadata, tokens = self.metadata, list(self.metadata["tokens"])
        kinds = metadata.get("token_type") or [TokenType.NORMAL] * len(tokens)
        last_named = max(metadata.get(f"{key}_token_id", -1) for key in _SPECIAL.values())
        while len(tokens) - 1 > last_named and kinds[len(tokens) - 1] == TokenType.UNUSED:
            tokens.pop()
        ids = {token: index for index, token in reversed(list(enumerate(tokens)))}
        backend = self._byte_level(ids, rule) if rule else self._sentencepiece(ids, kinds)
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

    def _byte_level(self, ids: dict[str, int], rule: _PreTokenizer) -> Any:
        from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

        merges = [tuple(merge.split(" ", 1)) for merge in self.metadata.get("merges", ())]
        backend = Tokenizer(models.BPE(ids, merges, ignore_merges=rule.ignore_merges))
        steps: list[Any] = [pre_tokenizers.Digits(individual_digits=True)] * rule.splits_digits
        steps += [pre_tokenizers.Split(Regex(rule.pattern), "isolated")] if rule.pattern else []
        steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not rule.pattern))
        backend.pre_tokenizer = pre_tokenizers.Sequence(steps)
        backend.decoder = decoders.ByteLevel()
        if rule.uses_nfc:
            backend.normalizer = normalizers.NFC()
        return backend

    def _sentencepiece(self, ids: dict[str, int], kinds: list[int]) -> Any:
        from tokenizers import Tokenizer, decoders, models, pre_tokenizers

        scores = self.metadata["scores"]
        words = [token for token, index in ids.items() if kinds[index] == TokenType.NORMAL]
        merges = [
            (word[:cut], word[cut:])
            for word in sorted(words, key=lambda word: (-scores[ids[word]], ids[word]))
            for cut in range(1, len(word))
            if word[:cut] in ids and word[cut:] in ids
        ]
        unknown = next((t for t, index in ids.items() if kinds[index] == TokenType.UNKNOWN), None)
        model = models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
        backend, has_prefix = Tokenizer(model), self.metadata.get("add_space_prefix", True)
        scheme = "first" if has_prefix else "never"
        backend.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE, scheme, split=False)
        steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        backend.decoder = decoders.Sequence(steps + [decoders.Strip(" ", left=1)] * has_prefix)
        return backend
