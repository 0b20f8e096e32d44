"""Keeps an answer within a JSON schema, through llguidance."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from llguidance import LLMatcher, hf
from torch import Tensor

from ..engine.requests import NoTokenError
from .dialects import Dialect

# Free whitespace would let a model fill its answer with blank lines.
_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_LONGEST_ERROR = 300


class JsonGuide:
    def __init__(self, matcher: LLMatcher, vocabulary: int) -> None:
        self._matcher, self._vocabulary, self._consumed = matcher, vocabulary, 0

    def copy(self) -> "JsonGuide":
        """Returns a guide for another answer. This one must not have been used."""
        return JsonGuide(self._matcher.deep_copy(), self._vocabulary)

    def allowed(self, answer: list[int]) -> Tensor:
        self._matcher.consume_tokens(answer[self._consumed :])
        self._consumed, mask = len(answer), self._matcher.compute_bitmask()
        _check(self._matcher)
        bits = np.unpackbits(
            np.frombuffer(mask, np.uint8), count=self._vocabulary, bitorder="little"
        )
        return torch.from_numpy(bits.view(bool))


class Grammars:
    """Compiles grammars for one tokenizer, whose token trie takes about a second to build."""

    def __init__(self, tokenizer: Any, vocabulary: int, stop_ids: Iterable[int]) -> None:
        self._tokenizer, self._vocabulary, ends = tokenizer, vocabulary, sorted(stop_ids)
        if not ends:
            raise ValueError("the model has no stop token with which to end its JSON")
        self._trie = hf.from_tokenizer(tokenizer, max(vocabulary, len(tokenizer)), ends)

    def for_value(self, schema: Any, dialect: Dialect | None, prompt: list[int]) -> JsonGuide:
        return self._guide(f"answer: {_json(schema)}", dialect, prompt)

    def for_call(self, tools: Mapping[str, Any], dialect: Dialect, prompt: list[int]) -> JsonGuide:
        """The answer is {"name": ..., "arguments": ...} for one of `tools`, which are schemas."""
        starts = (json.dumps(f'{{"name": {json.dumps(name)}, "arguments": ') for name in tools)
        choices = (f'{start} arguments_{index} "}}"' for index, start in enumerate(starts))
        rules = (
            f"arguments_{index}: {_json(schema)}" for index, schema in enumerate(tools.values())
        )
        return self._guide("\n".join([f"answer: {' | '.join(choices)}", *rules]), dialect, prompt)

    def _guide(self, rules: str, dialect: Dialect | None, prompt: list[int]) -> JsonGuide:
        start = ""
        if dialect and (way := dialect.reasoning):  # A model may reason freely first.
            opening, closing, header = map(self._marker, (way.open, way.close, way.answer))
            rest = f"REASONING {closing}" + " SPACE?" * (not header)
            # Free text would take in a closing marker that is made of ordinary tokens.
            can_close, is_open = closing.startswith("<["), dialect.is_reasoning_after(prompt)
            if is_open and not can_close:
                raise ValueError(f"the tokenizer has no {way.close} token to end the reasoning")
            start = (rest if is_open else f"({opening} {rest})?" * can_close) + f" {header}"
        lark = f"start: {start} answer\nREASONING: /(.|\\n)*/\nSPACE: /\\n{{1,2}}/\n{rules}\n"
        matcher = LLMatcher(self._trie, LLMatcher.grammar_from_lark(lark), log_level=0)
        _check(matcher)
        return JsonGuide(matcher, self._vocabulary)

    def _marker(self, text: str) -> str:
        """Writes markup in Lark, in which a special token goes by its id."""
        parts = []
        for part in filter(None, re.split(r"(<[^<>]+>)", text)):
            ids = self._tokenizer.encode(part, add_special_tokens=False)
            is_special = len(ids) == 1 and self._trie.is_special_token(ids[0])
            parts.append(f"<[{ids[0]}]>" if is_special else json.dumps(part))
        return " ".join(parts)


def _json(schema: Any) -> str:
    # The schema's own options could make llguidance ignore what it cannot enforce.
    return f"%json {json.dumps({**schema, 'x-guidance': _STYLE})}"


def _check(matcher: LLMatcher) -> None:
    if matcher.is_error():
        reason = matcher.get_error().splitlines()[0][:_LONGEST_ERROR]
        raise NoTokenError(f"the schema cannot be enforced: {reason}")
