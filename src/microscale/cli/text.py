"""Reads and checks text from the terminal, a pipe or a file."""

import sys
from pathlib import Path

_LONGEST_FILE = 64 << 20  # This is far beyond any model's context.


def clean_text(text: str) -> str:
    """Refuses undecodable text, and strips a leading byte-order mark."""
    try:
        text.encode()
    except UnicodeEncodeError:  # Python turns bytes that it cannot decode into lone surrogates
        raise undecodable(sys.getfilesystemencoding()) from None
    return text.lstrip("\ufeff")


def undecodable(encoding: str, what: str = "the prompt") -> ValueError:
    return ValueError(f"{what} is not {encoding.upper()} text; convert it, as with iconv")


def read_text(path: Path | None) -> str:
    """Reads a UTF-8 file, or standard input for None, without its final line breaks."""
    name = str(path or "standard input")
    try:
        if path is None:
            text = sys.stdin.read(_LONGEST_FILE + 1) if sys.stdin else ""
        else:
            with path.open(encoding="utf-8-sig") as file:
                text = file.read(_LONGEST_FILE + 1)
    except UnicodeDecodeError as error:
        raise undecodable(error.encoding, name) from None
    if len(text) > _LONGEST_FILE:
        raise ValueError(f"{name} has more than {_LONGEST_FILE:,} characters; give a part of it")
    if "\0" in text:  # UTF-16 without a byte-order mark can pass for UTF-8.
        raise undecodable("utf-8", name)
    return clean_text(text).replace("\r\n", "\n").rstrip("\n")
