"""The header that every rank sends to every other at the start of a call, and its checks."""

import json
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

HEADER_BYTES = 512
_NUMBERS = struct.Struct("<q??")  # the fields of Header; the call's settings follow, as JSON
_MAX_ERROR_LENGTH = 240  # JSON may double this, and it must still fit in the header


class Call:
    """One collective call's settings and first error, which the handshake sends to all ranks.

    Args:
        is_idle: This rank has no tokens of its own, and only runs its experts for the others.
        is_blocking: The caller waits for the payload at once, so it may travel with the header.
    """

    def __init__(self, name: str, is_idle: bool = False, is_blocking: bool = False) -> None:
        self.name, self.is_idle, self.is_blocking = name, is_idle, is_blocking
        self.settings: dict[str, Any] = {"call": name}  # must be equal on all ranks
        self.varying: dict[str, Any] = {}  # must be equal on all ranks, but may change per call
        self.error: Exception | None = None

    def deferring_errors(self) -> "Call":
        """A context that records its first error, since raising would leave other ranks waiting."""
        return self

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if isinstance(error, Exception):
            self.error = self.error or error
        return isinstance(error, Exception)


class Header(NamedTuple):
    rows: int  # the payload's rows for the rank that reads this
    is_inline: bool  # whether they follow in this same message
    is_idle: bool


def write_headers(call: Call, counts: Sequence[int], is_inline: bool) -> list[bytes]:
    """Returns the header for each rank."""
    content = call.settings | call.varying
    if call.error is not None:
        line = " ".join(str(call.error).split())[:_MAX_ERROR_LENGTH]
        content = {"error": "".join(c if " " <= c <= "~" else "?" for c in line)}
    text = json.dumps(content, default=str).encode().ljust(HEADER_BYTES - _NUMBERS.size)
    if len(text) > HEADER_BYTES - _NUMBERS.size:
        call.error = ValueError(f"the settings of {call.name} are too long for its handshake")
        return write_headers(call, counts, False)
    return [_NUMBERS.pack(count, is_inline, call.is_idle) + text for count in counts]


def read_headers(call: Call, headers: Sequence[bytes]) -> list[Header]:
    """Parses the header from each rank. All raise if any has an error or other settings."""
    texts = [header[_NUMBERS.size :] for header in headers]
    if call.error is not None or texts.count(texts[0]) != len(texts):
        error = call.error or ValueError(_disagreement(texts))
        vars(error)["_is_on_every_rank"] = True
        raise error
    return [Header(*_NUMBERS.unpack_from(header)) for header in headers]


def was_in_a_handshake(error: Exception) -> bool:
    return hasattr(error, "_is_on_every_rank")


def _disagreement(texts: Sequence[bytes]) -> str:
    contents = []
    for rank, text in enumerate(texts):
        try:
            contents.append(json.loads(text))
        except ValueError:
            return f"rank {rank} ran some other collective; all ranks must make the same calls"
        if "error" in contents[-1]:
            return f"on rank {rank}: {contents[-1]['error']}"
    keys = [key for content in contents for key in content]
    key, rank = next(
        (k, r)
        for k in keys
        for r, content in enumerate(contents)
        if content.get(k) != contents[0].get(k)
    )
    return (
        f"the ranks disagree on the {key}: rank 0 has {contents[0].get(key)}, "
        f"and rank {rank} has {contents[rank].get(key)}"
    )
