"""Keeps a calibration's finished steps on disk, so that an interrupted one can resume."""

import contextlib
import os
import pickle
import shutil
import tempfile
import warnings
import weakref
from collections.abc import Iterator, Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

import filelock
import torch
import xxhash
from torch import Tensor

from ..checkpoints import AnyTensor, Checkpoint, reporting_write_errors
from ..tensor import QuantizedTensor


class Journal:
    """Named sets of tensors, each of which is on disk whole or not at all.

    Without a folder it takes a temporary one, which lasts until `close`.
    """

    def __init__(self, folder: Path | None = None) -> None:
        self.is_lasting = folder is not None
        self._folder = folder or Path(tempfile.mkdtemp())
        self._remove = None if folder else weakref.finalize(self, shutil.rmtree, self._folder, True)

    def __contains__(self, step: str) -> bool:
        return (self._folder / step).exists()

    def read(self, step: str) -> dict[str, Any]:
        """Returns the step's tensors, or none if it is not finished."""
        if step not in self:
            return {}
        try:
            entries = torch.load(self._folder / step, "cpu", weights_only=True)
        except (RuntimeError, EOFError, OSError, pickle.UnpicklingError):
            raise ValueError(
                f"{self._folder / step} is damaged; delete it, and run again"
            ) from None
        return {k: v if isinstance(v, Tensor) else QuantizedTensor(*v) for k, v in entries.items()}

    def write(self, step: str, tensors: Mapping[str, AnyTensor]) -> None:
        entries = {k: v if isinstance(v, Tensor) else _fields(v) for k, v in tensors.items()}
        draft = self._folder / "draft"
        with reporting_write_errors(self._folder, RuntimeError):
            self._folder.mkdir(exist_ok=True)
            with draft.open("wb") as file:
                torch.save(entries, file)
                if self.is_lasting:
                    file.flush()
                    os.fsync(file.fileno())
            draft.replace(self._folder / step)

    def remove(self, step: str) -> None:
        (self._folder / step).unlink(missing_ok=True)

    def close(self) -> None:
        if self._remove is not None:
            self._remove()


def _fields(q: QuantizedTensor) -> tuple[Any, ...]:
    q = q.to("cpu")
    return q.format, q.codes, q.scales, tuple(q.shape), q.global_scale


def journal_for(root: Path, source: Checkpoint, *settings: object) -> Journal:
    """Opens the journal under `root` of exactly these weights and settings, or starts it."""
    config = source.skeleton.config.to_diff_dict()
    config.pop("transformers_version", None)
    digest = xxhash.xxh3_128(repr((version("microscale"), config, settings)).encode())
    for name, stored in source.tensors.items():
        digest.update(name.encode())
        for part in [[run] for run in stored.runs()] or [[]]:
            values = stored.read(*part)
            for field in [values] if isinstance(values, Tensor) else _fields(values):
                if isinstance(field, Tensor):
                    digest.update(field.contiguous().view(-1).view(torch.uint8).numpy().data)
    folder = root / digest.hexdigest()
    if folder.exists():
        warnings.warn(f"resuming the calibration in {root}", stacklevel=1)
    elif any(entry.is_dir() for entry in root.iterdir()):
        warnings.warn(
            f"starting anew, since the calibration in {root} had another model, text or options; "
            "it is kept until this one ends",
            stacklevel=1,
        )
    return Journal(folder)


@contextlib.contextmanager
def journals_in(root: Path) -> Iterator[Path]:
    """Locks a folder for journals. It is removed at the end, unless an error leaves work in it."""
    with reporting_write_errors(root):
        root.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(root / "lock", timeout=0)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise FileExistsError(f"another process is calibrating in {root}; wait for it") from None
    worth_keeping = "*/*"
    try:
        yield root
        worth_keeping = ""
    except ValueError:  # A refusal would come again, so the text alone is no use.
        worth_keeping = "*/*-*"  # any step of a layer or a batch
        raise
    finally:
        if worth_keeping and any(root.glob(worth_keeping)):
            warnings.warn(f"the same command will resume from {root}", stacklevel=1)
        else:
            shutil.rmtree(root, ignore_errors=True)
        lock.release()
