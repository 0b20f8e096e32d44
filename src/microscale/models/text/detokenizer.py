"""Turns tokens into text as they come, and finds stop strings in it."""

import functools
import re
from collections.abc import Sequence
from typing import Any

from tokenizers.decoders import DecodeStream

_BYTE_TOKEN = re.compile("<0x([0-9A-F]{2})>")
_CONTEXT = 8  # The tokens of a prompt that decide how the next one is spaced.
_PARTIAL = "\ufffd"  # What an incomplete character decodes to.


def decode(tokenizer: Any, ids: Sequence[int], skip_special_tokens: bool = True) -> str:
    return tokenizer.decode(
        list(ids), skip_special_tokens=skip_special_tokens, clean_up_tokenization_spaces=False
    )


class Detokenizer:
    """Gives, piece by piece, the text that decoding all of the tokens at once would.

    SentencePiece drops a leading space from whatever it decodes. It is kept after a `prompt`.
    """

    def __init__(self, tokenizer: Any, prompt: Sequence[int] = ()) -> None:
        self._tokenizer, self._backend = tokenizer, getattr(tokenizer, "backend_tokenizer", None)
        tail = list(prompt[-_CONTEXT:])
        while tail and _BYTE_TOKEN.fullmatch(self._name(tail[-1])):
            tail.pop()
        while tail and decode(tokenizer, tail).endswith(_PARTIAL):
            tail.pop()
        self._last = tail  # The tokens of the last piece.
        self._held: list[int] = []  # The tokens since then.
        self._stream, self._fed = DecodeStream(skip_special_tokens=True), 0
        if self._backend is not None and tail:
            self._stream.step(self._backend, tail)

    def put(self, token: int) -> str:
        self._held.append(token)
        # A run of byte tokens is decoded as a whole, even when special tokens interrupt it.
        if _BYTE_TOKEN.fullmatch(self._name(token)):
            return ""
        if len(self._held) > 1 and not decode(self._tokenizer, [token]):
            return ""
        if self._backend is None:  # A tokenizer that is written in Python has no stream.
            piece = "" if (text := self.held()).endswith(_PARTIAL) else text
        else:
            piece = self._stream.step(self._backend, self._held[self._fed :]) or ""
            self._fed = len(self._held)
        if piece:
            self._last, self._held, self._fed = self._held, [], 0
        return piece

    def held(self) -> str:
        """Returns the text of the tokens that are held back, as it is if no more follow."""
        if not self._held:
            return ""
        before = decode(self._tokenizer, self._last)
        return decode(self._tokenizer, self._last + self._held)[len(before) :]

    def _name(self, token: int) -> str:
        if self._backend is not None:
            return self._backend.id_to_token(token) or ""
        return self._tokenizer.convert_ids_to_tokens(token) if token < len(self._tokenizer) else ""


class StopStrings:
    """Passes text on until a stop string ends, and holds back what might become one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops, self._held, self.is_found = stops, "", False

    def put(self, text: str) -> str:
        if self.is_found or not self._stops:
            return "" if self.is_found else text
        text = self._held + text
        # The one that ends first wins, so the result does not depend on where tokens end.
        spans = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        if spans:
            self._held, self.is_found = "", True
            return text[: min(spans)[1]]
        first = max(len(text) - max(map(len, self._stops)) + 1, 0)
        while first < len(text) and not any(stop.startswith(text[first:]) for stop in self._stops):
            first += 1
        self._held = text[first:]
        return text[:first]

    def would_stop(self, text: str) -> bool:
        return any(stop in self._held + text for stop in self._stops)

    def end(self) -> str:
        held, self._held = self._held, ""
        return held


def check_stops(stop: str | Sequence[str] | None) -> tuple[str, ...]:
    stops = (stop,) if isinstance(stop, str) else tuple(stop or ())
    if not all(isinstance(text, str) for text in stops):
        raise TypeError("stop must be a string or a list of them; ids go in stop_token_ids")
    if "" in stops:
        raise ValueError("stop holds an empty string, which would end every answer at once")
    return stops


def token_bytes(tokenizer: Any, token: int) -> bytes:
    """Returns what a token adds to the middle of a text, which may be part of a character."""
    alone = decode(tokenizer, [token], False)
    if _PARTIAL not in alone:
        return decode(tokenizer, [token, token], False)[len(alone) :].encode()
    name = tokenizer.convert_ids_to_tokens(token)
    if byte := _BYTE_TOKEN.fullmatch(name):
        return bytes.fromhex(byte[1])
    alphabet = _byte_alphabet()
    return bytes(map(alphabet.__getitem__, name)) if {*name} <= alphabet.keys() else alone.encode()


@functools.cache
def _byte_alphabet() -> dict[str, int]:
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    return {character: byte for byte, character in bytes_to_unicode().items()}
