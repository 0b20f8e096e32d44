"""Checks text from the terminal, and prints generated tokens to it."""

import re
import sys
from typing import Any


def clean_text(text: str) -> str:
    """Refuses undecodable text, and strips a leading byte-order mark."""
    try:
        text.encode()
    except UnicodeEncodeError:  # Python turns bytes that it cannot decode into lone surrogates
        raise undecodable(sys.getfilesystemencoding()) from None
    return text.lstrip("\ufeff")


def undecodable(encoding: str) -> ValueError:
    return ValueError(f"the prompt is not {encoding.upper()} text; convert it, as with iconv")


class Printer:
    """Prints, piece by piece, the text that decoding all of the tokens at once would give."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self.ids: list[int] = []
        # The last printed piece is ids[_start:_end]. It is decoded again with the tokens after it,
        # because SentencePiece drops a leading space from whatever it decodes.
        self._start = self._end = 0

    def put(self, token: int) -> None:
        self.ids.append(token)
        # Hold back byte tokens such as <0xE2>, and special tokens: the tokenizer decodes a run of
        # byte tokens as a whole, even when special tokens interrupt it.
        name = self._tokenizer.convert_ids_to_tokens(token) if self.decode([token]) else None
        if name is not None and not re.fullmatch("<0x[0-9A-F]{2}>", name):
            piece = self._unprinted()
            if not piece.endswith("\ufffd"):  # U+FFFD means that a character is incomplete
                self._start, self._end = self._end, len(self.ids)
                print(piece, end="", flush=True)

    def end(self) -> None:
        print(self._unprinted(), flush=True)

    def decode(self, ids: list[int]) -> str:
        return self._tokenizer.decode(
            ids, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )

    def _unprinted(self) -> str:
        printed = self.decode(self.ids[self._start : self._end])
        return self.decode(self.ids[self._start :])[len(printed) :]
