"""Text for measuring and calibrating, as windows of token ids."""

import io
import itertools
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TextIO

import torch
from torch import Tensor

from ..checkpoints import Checkpoint
from ..models.engine.rope import unscaled_context_length

# A str is the text itself, and a Path names a text file. Token ids need no tokenizer.
Text = str | os.PathLike[str] | Sequence[int] | Tensor

WINDOW = 512
_PIECE_CHARACTERS = 1 << 16
_LAST_WORD = re.compile(r".*\S(?= \w)", re.DOTALL)


def window_length(source: Checkpoint) -> int:
    return int(min(WINDOW, unscaled_context_length(source.skeleton.config)))


def check_text(text: Text | None, max_tokens: int | None = None) -> None:
    """Checks the arguments before a model is opened."""
    if max_tokens is not None and (not isinstance(max_tokens, int) or max_tokens < 1):
        raise ValueError(f"the number of tokens is {max_tokens!r}, but must be positive")
    if isinstance(text, list | tuple) and any(isinstance(item, str) for item in text):
        raise TypeError("the text is a list of strings; join them into one")
    if text is not None and not isinstance(text, str | os.PathLike):
        try:
            torch.as_tensor(text)
        except (TypeError, ValueError, RuntimeError):
            raise TypeError(
                f"the text is a {type(text).__name__} that does not make a tensor of token ids; "
                "give a str, a Path, or ids in one list or in lists of one length"
            ) from None
    if isinstance(text, str | os.PathLike) and not any(piece.strip() for piece in _pieces(text)):
        raise ValueError(f"{_describe(text)} is empty; give some text")


def windows(source: Checkpoint, text: Text, max_tokens: int | None = None) -> Iterator[Tensor]:
    """Yields the text as equal-length windows of ids. Each has a BOS if the tokenizer adds one."""
    length, vocabulary = window_length(source), source.skeleton.config.get_text_config().vocab_size
    if isinstance(text, str | os.PathLike):
        tokenizer = source.tokenizer()
        first = tokenizer("a")["input_ids"][:1]
        start, ids = first if first == [tokenizer.bos_token_id] else [], _token_ids(tokenizer, text)
    else:
        start, ids = [], iter(torch.as_tensor(text).flatten().tolist())
    for count in itertools.count() if max_tokens is None else range(max(max_tokens // length, 1)):
        window = start + list(itertools.islice(ids, length - len(start)))
        if len(window) < length and count > 0:
            return
        if len(window) < length:
            hint = "; a str is taken as the text itself, so name a file by a Path"
            raise ValueError(
                f"{_describe(text)} is too short: it has {len(window) - len(start)} tokens, and a "
                f"window takes {length}{hint if isinstance(text, str) else ''}"
            )
        if not all(isinstance(token, int) and 0 <= token < vocabulary for token in window):
            raise ValueError(f"the text holds a token id outside 0 to {vocabulary - 1}")
        yield torch.tensor(window)


def _describe(text: Text) -> str:
    return os.fspath(text) if isinstance(text, os.PathLike) else "the text"


def _token_ids(tokenizer: Any, text: str | os.PathLike[str]) -> Iterator[int]:
    for piece in _pieces(text):
        # A literal "<s>" in the text is tokenized as plain characters, not as the special token.
        options = {"add_special_tokens": False, "split_special_tokens": True, "verbose": False}
        yield from tokenizer(piece, **options)["input_ids"]


def _pieces(text: str | os.PathLike[str]) -> Iterator[str]:
    """Yields the text in pieces, cut between words so that the cuts change no token."""
    rest = ""
    with _open(text) as file:
        try:
            while more := file.read(_PIECE_CHARACTERS):
                if "\0" in more:  # a NUL means UTF-16 without a byte-order mark, or binary data
                    raise UnicodeError
                whole = rest + more
                cut = match.end() if (match := _LAST_WORD.match(whole)) else len(whole)
                rest = whole[cut:]
                yield whole[:cut]
        except UnicodeError:
            raise ValueError(f"{_describe(text)} is not UTF-8 text; save it as UTF-8") from None
    yield rest


def _open(text: str | os.PathLike[str]) -> TextIO:
    if isinstance(text, str):
        return io.StringIO(text, newline=None)
    if Path(text).exists() and not Path(text).is_file():  # the file is read more than once
        raise ValueError(f"{text} is a folder or a pipe; put the text in a file")
    return Path(text).open(encoding="utf-8-sig")
