"""Output that appears whole or not at all."""

import contextlib
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import filelock

_STAGING_SUFFIX = ".microscale-partial"


def is_gguf(path: str | os.PathLike[str]) -> bool:
    return os.fspath(path).lower().endswith(".gguf")


def check_output(path: Path, force: bool) -> None:
    """Finds a caller's mistakes before any work."""
    if path.exists() and path.is_dir() == is_gguf(path):
        kind = "a folder, not a GGUF file" if path.is_dir() else "a file, not a folder"
        raise FileExistsError(f"{path} is {kind}; choose another name")
    if not force and (path.is_file() or (path.is_dir() and _contents(path))):
        raise FileExistsError(
            f"{path} exists already; choose another name, or replace it with --force (force=True)"
        )


@contextlib.contextmanager
def new_file(path: Path, force: bool) -> Iterator[Path]:
    """Gives the place to write, in a folder that may hold scratch files too."""
    with _staging(path, path.parent, force) as staging:
        draft = staging / "draft"
        yield draft
        _flush([draft])
        check_output(path, force)
        draft.replace(path)


@contextlib.contextmanager
def new_folder(path: Path, force: bool, replaced: Sequence[str]) -> Iterator[Path]:
    """Gives the folder to fill.

    Of a folder that is there already, only the files that match the patterns `replaced` go. Its
    config.json leaves first and the new one comes last, so no mixture of the two can be loaded.
    """
    with _staging(path, path if path.is_dir() else path.parent, force) as staging:
        draft, old = staging / "draft", staging / "old"
        draft.mkdir()
        yield draft
        files = [file for file in draft.rglob("*") if file.is_file()]
        _flush(files)
        check_output(path, force)
        if not path.exists():
            draft.rename(path)
            return
        old.mkdir()
        stale = {file for pattern in replaced for file in path.glob(pattern) if not file.is_dir()}
        for index, file in enumerate(sorted(stale, key=lambda file: file.name != "config.json")):
            file.rename(old / str(index))
        for file in sorted(files, key=lambda file: file.name == "config.json"):
            target = path / file.relative_to(draft)
            target.parent.mkdir(exist_ok=True)
            file.replace(target)


@contextlib.contextmanager
def _staging(path: Path, parent: Path, force: bool) -> Iterator[Path]:
    """A hidden folder on the output's file system. What a killed run left there is removed."""
    check_output(path, force)
    staging = parent / f".{path.absolute().name}{_STAGING_SUFFIX}"
    staging.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(staging / "lock", timeout=0)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise FileExistsError(f"another process is writing {path}; wait for it") from None
    work = staging / "work"
    try:
        shutil.rmtree(work, ignore_errors=True)
        work.mkdir()
        yield work
    finally:
        shutil.rmtree(staging, ignore_errors=True)
        lock.release()


@contextlib.contextmanager
def reporting_write_errors(path: Path, *kinds: type[Exception]) -> Iterator[None]:
    """Libraries report a full disk in their own ways, and name our scratch file if any."""
    caught: tuple[type[Exception], ...] = (OSError, *kinds)
    try:
        yield
    except caught as error:
        reason = getattr(error, "strerror", None) or error
        raise OSError(f"cannot write {path} ({reason}); check that its disk has room") from error


def _contents(folder: Path) -> list[Path]:
    return [entry for entry in folder.iterdir() if not entry.name.endswith(_STAGING_SUFFIX)]


def _flush(files: list[Path]) -> None:
    """Without this, a power cut could leave the new names on empty files."""
    for file in files:
        with file.open("r+b") as opened:
            os.fsync(opened.fileno())


@contextlib.contextmanager
def flushing_early() -> Iterator[Callable[[Path], None]]:
    """Gives a function that sends a file on its way to the disk, while the next part is made."""
    started: list[Future[None]] = []
    with ThreadPoolExecutor(1) as worker:

        def flush(file: Path) -> None:
            if not started or started[-1].done():
                descriptor = os.open(file, os.O_RDWR)
                started.append(worker.submit(os.fsync, descriptor))
                started[-1].add_done_callback(lambda _: os.close(descriptor))

        yield flush
    for future in started:
        future.result()  # a failure is told only to the first who asks
