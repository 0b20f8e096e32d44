"""Reading bytes from a model's files, and what to say of a damaged one."""

import mmap
import os
import weakref
from pathlib import Path

import torch
from torch import Tensor

_SMALLEST_MAPPED = 16 << 20
_LFS_POINTER = b"version https://git-lfs"


class OpenFile:
    """Stays open while anything refers to it, so a model that is replaced meanwhile reads whole."""

    def __init__(self, path: Path) -> None:
        self.path, self.descriptor = path, os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.descriptor)

    def read(self, offset: int, count: int) -> Tensor:
        """Large runs are mapped, and leave memory with their tensor. So copy what is to be kept."""
        if offset + count > os.fstat(self.descriptor).st_size:
            raise ValueError(cut_short(self.path, offset + count, at_least=True))
        if count == 0:
            return torch.empty(0, dtype=torch.uint8, device="cpu")
        skipped = offset % mmap.ALLOCATIONGRANULARITY
        pages = mmap.mmap(
            self.descriptor, skipped + count, access=mmap.ACCESS_COPY, offset=offset - skipped
        )
        data = torch.frombuffer(pages, dtype=torch.uint8, offset=skipped)
        # Each mapping holds a descriptor, and a file may put a tensor at any address.
        return data if count >= _SMALLEST_MAPPED and offset % 8 == 0 else data.clone()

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
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise ValueError(
                f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull`"
            )


def cut_short(path: Path, expected: int, at_least: bool = False) -> str:
    sizes = f"{path.stat().st_size:,} bytes of {'at least ' * at_least}{expected:,}"
    return f"{path} is cut short: it has {sizes}; download it again"
