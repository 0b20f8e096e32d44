"""Reading bytes from a model's files, and what to say of a damaged one."""

import os
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

LFS_POINTER = b"version https://git-lfs"


class Stamp(NamedTuple):
    """What a file was when it was opened."""

    path: Path  # absolute
    status: os.stat_result

    def is_replaced(self) -> bool:
        """Whether its name now leads to another file, or to other contents."""
        return self.path.exists() and _version(self.path.stat()) != _version(self.status)


def _version(status: os.stat_result) -> tuple[int, ...]:
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


def check_one_version(stamps: Sequence[Stamp]) -> None:
    """Refuses files of which only some were replaced: the copying may have begun before we did."""
    replaced = [stamp for stamp in stamps if stamp.is_replaced()]
    if 0 < len(replaced) < len(stamps):
        raise SourceChangedError.of(replaced[0].path)


class SourceChangedError(OSError):
    @classmethod
    def of(cls, path: Path) -> "SourceChangedError":
        return cls(f"{path} changed while it was being read; run this again once nothing writes it")


class OpenFile:
    """Reads a file as it was when it was opened, even once it is renamed over, or else raises."""

    def __init__(self, path: Path) -> None:
        self.path, self.descriptor = path, os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.descriptor)
        self.stamp = Stamp(path.absolute(), os.fstat(self.descriptor))

    def read(self, offset: int, count: int) -> Tensor:
        """Copies, since touching a mapping of a file that was truncated kills the process."""
        if offset + count > self.stamp.status.st_size:
            raise ValueError(cut_short(self.path, offset + count, at_least=True))
        data = torch.empty(count, dtype=torch.uint8, device="cpu")
        buffer, done = data.numpy().data, 0
        while done < count and (step := os.preadv(self.descriptor, [buffer[done:]], offset + done)):
            done += step  # one call gives at most 2 GB
        if done < count or self.was_written():
            raise SourceChangedError.of(self.path)
        return data

    def read_all(self) -> bytes:
        return self.read(0, self.stamp.status.st_size).numpy().tobytes()

    def was_written(self) -> bool:
        """`cp -p` can put the old mtime back, but not the ctime. Linking changes that too."""
        then, now = self.stamp.status, os.fstat(self.descriptor)
        is_touched = now.st_ctime_ns != then.st_ctime_ns and now.st_nlink == then.st_nlink
        return is_touched or _version(now) != _version(then)

    def read_part(
        self, offset: int, nbytes: int, shape: tuple[int, ...], part: slice
    ) -> tuple[Tensor, tuple[int, ...]]:
        """The bytes and the shape of a run along a tensor's first axis."""
        if part == slice(None):
            return self.read(offset, nbytes), shape
        run, each = range(shape[0])[part], nbytes // shape[0]
        return self.read(offset + run.start * each, len(run) * each), (len(run), *shape[1:])


def refuse_lfs_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(len(LFS_POINTER)) == LFS_POINTER:
            raise lfs_pointer_error(path)


def lfs_pointer_error(path: Path) -> ValueError:
    return ValueError(f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull`")


def cut_short(path: Path, expected: int, at_least: bool = False) -> str:
    sizes = f"{path.stat().st_size:,} bytes of {'at least ' * at_least}{expected:,}"
    return f"{path} is cut short: it has {sizes}; download it again"
