"""Reads bytes from a model's files, and detects files that are damaged or change while open."""

import contextlib
import contextvars
import mmap
import os
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

_SMALLEST_MAPPED = 16 << 20
_may_map = contextvars.ContextVar("may_map", default=True)


class SourceChangedError(OSError):
    @classmethod
    def of(cls, path: Path) -> "SourceChangedError":
        return cls(f"{path} changed while it was being read; run this again once nothing writes it")


@contextlib.contextmanager
def unmapped_reads() -> Iterator[None]:
    """Disables mmap, which halves load time but causes SIGBUS if a file is truncated mid-job."""
    token = _may_map.set(False)
    try:
        yield
    finally:
        _may_map.reset(token)


def check_one_version(files: Sequence["OpenFile"]) -> None:
    """Raises if only some of the files were replaced, since they may then mix two models."""
    replaced = [file for file in files if file.is_replaced()]
    if 0 < len(replaced) < len(files):
        raise SourceChangedError.of(replaced[0].path)


def check_unwritten(files: Sequence["OpenFile"]) -> None:
    """Raises if a file was modified. Call it after reading, since mmap shows later writes."""
    for file in files:
        if file.was_written():
            raise SourceChangedError.of(file.path)


def _version(status: os.stat_result) -> tuple[int, ...]:
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


class OpenFile:
    """A file kept open while referenced, so it stays readable if another file takes its path."""

    def __init__(self, path: Path) -> None:
        self.path, self.descriptor = path, os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.descriptor)
        self.absolute_path, self.status = path.absolute(), os.fstat(self.descriptor)

    def read(self, offset: int, count: int) -> Tensor:
        """Returns uint8 [count]. A large read is an mmap of the file, so copy what you keep."""
        if offset + count > self.status.st_size:
            raise ValueError(cut_short(self.path, offset + count, at_least=True))
        # Small reads are copied because each mapping holds a file descriptor, and unaligned reads
        # because they could not be viewed as a wider dtype.
        if count >= _SMALLEST_MAPPED and offset % 8 == 0 and _may_map.get():
            check_unwritten([self])
            skipped = offset % mmap.ALLOCATIONGRANULARITY
            pages = mmap.mmap(
                self.descriptor, skipped + count, access=mmap.ACCESS_COPY, offset=offset - skipped
            )
            return torch.frombuffer(pages, dtype=torch.uint8, offset=skipped)
        data = np.empty(count, np.uint8)  # NumPy asks for huge pages, which fill faster.
        done = 0
        while done < count and (
            step := os.preadv(self.descriptor, [data.data[done:]], offset + done)
        ):
            done += step  # One preadv call returns at most 2 GB.
        if done < count or self.was_written():
            raise SourceChangedError.of(self.path)
        return torch.from_numpy(data) if count else torch.empty(0, dtype=torch.uint8, device="cpu")

    def read_all(self) -> bytes:
        return self.read(0, self.status.st_size).numpy().tobytes()

    def was_written(self) -> bool:
        """Whether the file has been modified since it was opened."""
        # `cp -p` restores the mtime, so check the ctime too, unless a link or chmod explains it.
        then, now = self.status, os.fstat(self.descriptor)
        fields = ("st_nlink", "st_mode", "st_uid", "st_gid")
        is_explained = any(getattr(now, field) != getattr(then, field) for field in fields)
        is_touched = now.st_ctime_ns != then.st_ctime_ns and not is_explained
        return is_touched or _version(now) != _version(then)

    def is_replaced(self) -> bool:
        """Whether the path now leads to another file, or to other contents."""
        path = self.absolute_path
        return path.exists() and _version(path.stat()) != _version(self.status)

    def read_part(
        self, offset: int, nbytes: int, shape: tuple[int, ...], part: slice
    ) -> tuple[Tensor, tuple[int, ...]]:
        """Returns the bytes and the shape of a slice along a tensor's first axis."""
        if part == slice(None):
            return self.read(offset, nbytes), shape
        run, each = range(shape[0])[part], nbytes // shape[0]
        return self.read(offset + run.start * each, len(run) * each), (len(run), *shape[1:])


def refuse_lfs_pointer(path: Path, contents: bytes) -> None:
    if contents.startswith(b"version https://git-lfs"):
        raise ValueError(f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull`")


def cut_short(path: Path, expected: int, at_least: bool = False) -> str:
    sizes = f"{path.stat().st_size:,} bytes of {'at least ' * at_least}{expected:,}"
    return f"{path} is cut short: it has {sizes}; download it again"
