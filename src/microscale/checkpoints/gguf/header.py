"""Parses a GGUF file's metadata and tensor table, and checks them against the file's size.

The gguf package's reader is not used: it trusts every length, takes seconds over a vocabulary, and
rejects the type ids that upstream has not assigned.
"""

import dataclasses
import math
import os
import re
import struct
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from ...display import listed
from ..raw_files import OpenFile, cut_short, refuse_lfs_pointer
from .blocks import PROPOSAL_TYPES, TYPES, TensorType

_SCALARS = dict(enumerate("BbHhIif?")) | {10: "Q", 11: "q", 12: "d"}
_FLOAT32, _STRING, _ARRAY = 6, 8, 9
_MOST_AXES = 4
# These limits are far above any real file's, yet low enough to reject a damaged header quickly.
_MOST_ITEMS, _LONGEST_STRING = 1 << 22, 1 << 27
_SPLIT_NAME = re.compile(r"(?P<stem>.+)-\d{5}-of-(?P<count>\d{5})(?P<suffix>\.\w+)")


@dataclasses.dataclass(frozen=True)
class TensorInfo:
    shape: tuple[int, ...]  # The slowest axis comes first, as in PyTorch.
    kind: TensorType
    file: OpenFile
    offset: int

    @property
    def nbytes(self) -> int:
        return self.kind.nbytes(self.shape)

    def read(self, start: int = 0, count: int | None = None) -> Tensor:
        """Reads `count` of the tensor's bytes from `start`, or all that remain."""
        return self.file.read(self.offset + start, self.nbytes - start if count is None else count)


@dataclasses.dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]
    tensors: dict[str, TensorInfo]


def part_names(name: str) -> Iterator[str]:
    """Yields the names of all files of a split model, given one of them, or else just `name`."""
    if not (match := _SPLIT_NAME.fullmatch(name)) or not int(match["count"]):
        yield name
        return
    for index in range(int(match["count"])):
        yield f"{match['stem']}-{index + 1:05}-of-{match['count']}{match['suffix']}"


def read_start(
    stream: Callable[[int], bytes], source: str, mxfp6_proposal: bool
) -> tuple[dict[str, Any], dict[str, TensorType]] | None:
    """Returns a file's metadata and its tensors' types, or None if the stream ends before them."""
    try:
        metadata, entries = _Reader(source, stream).header()
    except EOFError:
        return None
    types = PROPOSAL_TYPES if mxfp6_proposal else TYPES
    if not mxfp6_proposal and any(entry[2] == 41 for entry in entries):
        return None  # Only the file's size tells whether to advise the option.
    unknown = TensorType(-1, "an unknown type", None, 1, 1)
    return metadata, {name: types.get(type_id, unknown) for name, _, type_id, _ in entries}


def read_header(path: Path, mxfp6_proposal: bool = False) -> Header:
    """Reads one file's header, or the merged headers of a split model given any of its files."""
    if not path.is_file():
        raise FileNotFoundError(
            f'cannot find the model {path}; name a file on the Hub as "org/repo/file.gguf"'
        )
    given = _read_file(path, mxfp6_proposal)
    count = given.metadata.get("split.count", 0)
    if count in (0, 1):
        return given
    names = list(part_names(path.name))
    if len(names) != count:
        raise ValueError(
            f"{path} is one of {count} parts; give them back their names, which end like "
            "-00001-of-00003.gguf"
        )
    if missing := [name for name in names if not path.with_name(name).is_file()]:
        raise FileNotFoundError(f"{path.parent} lacks {listed(missing)}; download the model again")
    parts = [_read_file(path.with_name(name), mxfp6_proposal) for name in names]
    tensors: dict[str, TensorInfo] = {}
    for index, (name, part) in enumerate(zip(names, parts, strict=True)):
        if part.metadata.get("split.no") != index or tensors.keys() & part.tensors.keys():
            raise ValueError(f"{path.with_name(name)} holds another part; download it again")
        tensors |= part.tensors
    return Header(parts[0].metadata, tensors)


def _read_file(path: Path, mxfp6_proposal: bool) -> Header:
    opened = OpenFile(path)
    refuse_lfs_pointer(path, os.pread(opened.descriptor, 64, 0))
    with open(opened.descriptor, "rb", closefd=False) as file:
        reader = _Reader(str(path), file.read, opened.status.st_size)
        try:
            metadata, entries = reader.header()
        except EOFError:
            raise ValueError(cut_short(path, reader.position, at_least=True)) from None
        alignment = metadata.get("general.alignment", 32)
        if not isinstance(alignment, int) or alignment < 1 or alignment & (alignment - 1):
            raise reader.damaged(f"its alignment is {alignment!r}")
        start = -(-file.tell() // alignment) * alignment

    def place(types: dict[int, TensorType]) -> tuple[dict[str, TensorInfo], int]:
        """Returns the tensors' locations and the expected file size. Raises on gaps or overlaps."""
        tensors, end = {}, 0
        for name, shape, type_id, offset in entries:
            if type_id not in types:
                raise reader.damaged(f"{name} has the unknown type {type_id}")
            tensors[name] = TensorInfo(shape, types[type_id], opened, start + offset)
            if offset != -(-end // alignment) * alignment or shape[-1] % types[type_id].block:
                raise reader.damaged(f"{name} does not fit its place")
            end = offset + tensors[name].nbytes
        if len(tensors) != len(entries):
            raise reader.damaged("a tensor's name is repeated")
        if entries and reader.size >= start + end + alignment:
            raise reader.damaged("it goes on past its last tensor")
        return tensors, start + end

    try:
        tensors, size = place(PROPOSAL_TYPES if mxfp6_proposal else TYPES)
    except ValueError as error:
        if not any(entry[2] in (40, 41) for entry in entries):
            raise
        verb = "leave out" if mxfp6_proposal else "pass"
        raise ValueError(
            f"{error}. Its type ids 40 and 41 are MXFP6 in files of a closed proposal, and NVFP4 "
            f"and Q1_0 in others: first {verb} --mxfp6-proposal (mxfp6_proposal=True)"
        ) from None
    if entries and reader.size < size:
        raise ValueError(cut_short(path, size))
    return Header(metadata, tensors)


class _Reader:
    """Raises EOFError where the bytes end too soon."""

    def __init__(self, source: str, read: Callable[[int], bytes], size: float = math.inf) -> None:
        self._source, self._read, self.size = source, read, size
        self.position = 0

    def damaged(self, reason: str) -> ValueError:
        return ValueError(f"{self._source} is damaged ({reason}); download it again")

    def header(self) -> tuple[dict[str, Any], list[tuple[str, tuple[int, ...], int, int]]]:
        """Returns the metadata, and each tensor's name, shape, type id and offset."""
        if self.bytes(4) != b"GGUF":
            raise ValueError(f"{self._source} is not a GGUF file")
        if (version := self.number("I")) not in (2, 3):
            raise ValueError(f"{self._source} has GGUF version {version}; microscale reads 2 and 3")
        tensor_count, key_count = self.count(), self.count()
        metadata: dict[str, Any] = {}
        for _ in range(key_count):
            key = self.string()
            metadata[key] = self.value(self.number("I"))
        return metadata, [self.tensor_entry() for _ in range(tensor_count)]

    def bytes(self, count: int) -> bytes:
        self.position += count
        if self.position > self.size or len(data := self._read(count)) < count:
            raise EOFError
        return data

    def number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self.bytes(struct.calcsize(f"<{code}")))[0]

    def count(self, most: int = _MOST_ITEMS) -> int:
        count: int = self.number("Q")
        if count > most:
            raise self.damaged(f"its header claims a length of {count:,}")
        return count

    def string(self) -> str:
        try:
            return self.bytes(self.count(_LONGEST_STRING)).decode()
        except UnicodeDecodeError:
            raise self.damaged("a name or a token is not UTF-8") from None

    def value(self, type_id: int) -> Any:
        if type_id == _STRING:
            return self.string()
        if type_id == _ARRAY:
            item_id, count = self.number("I"), self.count()
            if item_id == _STRING:
                return [self.string() for _ in range(count)]
            dtype = np.dtype(f"<{self._code(item_id)}")
            return np.frombuffer(self.bytes(count * dtype.itemsize), dtype).tolist()
        number = self.number(self._code(type_id))
        # Return the shortest decimal that rounds to this float32, so that 1e-6 reads as written.
        return float(str(np.float32(number))) if type_id == _FLOAT32 else number

    def _code(self, type_id: int) -> str:
        if type_id not in _SCALARS:
            raise self.damaged(f"a value has the unknown type {type_id}")
        return _SCALARS[type_id]

    def tensor_entry(self) -> tuple[str, tuple[int, ...], int, int]:
        name, axes = self.string(), self.number("I")
        if not 1 <= axes <= _MOST_AXES:
            raise self.damaged(f"{name} has {axes} axes")
        shape = tuple(reversed([self.number("Q") for _ in range(axes)]))
        if 0 in shape:
            raise self.damaged(f"{name} is empty")
        return name, shape, self.number("I"), self.number("Q")
