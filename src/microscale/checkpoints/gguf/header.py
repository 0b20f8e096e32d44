"""Parses a GGUF file's metadata and tensor table, and checks them against the file's size.

The gguf package's reader is not used: it trusts every length, takes seconds over a vocabulary, and
rejects the type ids that upstream has not assigned.
"""

import dataclasses
import os
import re
import struct
from pathlib import Path
from typing import Any, BinaryIO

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
_SPLIT_NAME = re.compile(r"(?P<stem>.+)-\d{5}-of-(?P<count>\d{5})(?P<suffix>\.gguf)", re.IGNORECASE)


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


def read_header(path: Path, mxfp6_proposal: bool = False) -> Header:
    """Reads one file's header, or the merged headers of a split model given any of its files."""
    if not path.is_file():
        raise FileNotFoundError(f"cannot find the model {path}; a GGUF file must be a local one")
    given = _read_file(path, mxfp6_proposal)
    count = given.metadata.get("split.count", 0)
    if count in (0, 1):
        return given
    match = _SPLIT_NAME.fullmatch(path.name)
    if match is None or int(match["count"]) != count:
        raise ValueError(
            f"{path} is one of {count} parts; give them back their names, which end like "
            "-00001-of-00003.gguf"
        )
    names = [f"{match['stem']}-{i + 1:05}-of-{count:05}{match['suffix']}" for i in range(count)]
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
        reader = _Reader(path, file)
        if reader.bytes(4) != b"GGUF":
            raise ValueError(f"{path} is not a GGUF file")
        if (version := reader.number("I")) not in (2, 3):
            raise ValueError(f"{path} has GGUF version {version}; microscale reads 2 and 3")
        tensor_count, key_count = reader.count(), reader.count()
        metadata: dict[str, Any] = {}
        for _ in range(key_count):
            key = reader.string()
            metadata[key] = reader.value(reader.number("I"))
        entries = [reader.tensor_entry() for _ in range(tensor_count)]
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
    def __init__(self, path: Path, file: BinaryIO) -> None:
        self._path, self._file, self.size = path, file, path.stat().st_size
        self._position = 0

    def damaged(self, reason: str) -> ValueError:
        return ValueError(f"{self._path} is damaged ({reason}); download it again")

    def bytes(self, count: int) -> bytes:
        self._position += count
        if self._position > self.size:
            raise ValueError(cut_short(self._path, self._position, at_least=True))
        return self._file.read(count)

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
