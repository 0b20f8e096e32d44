"""Output that appears whole or not at all."""

import contextlib
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import filelock

from .raw_files import SourceChangedError
from .swap import NEW, settle, swap_in

_STAGING_SUFFIX = ".microscale-partial"


def is_gguf(path: str | os.PathLike[str]) -> bool:
    return os.fspath(path).lower().endswith(".gguf")


def check_output(path: Path, force: bool) -> None:
    """Finds a caller's mistakes before any work."""
    nearest = next(place for place in (path, *path.absolute().parents) if os.path.lexists(place))
    if not nearest.exists():
        raise FileNotFoundError(
            f"{nearest} is a link to {nearest.readlink()}, which does not exist; "
            "remove the link, or choose another name"
        )
    if nearest != path and not nearest.is_dir():
        raise NotADirectoryError(f"{nearest} is a file, so {path} cannot be inside it")
    if path.exists() and not (path.is_file() if is_gguf(path) else path.is_dir()):
        kind = "a folder, not a GGUF file" if path.is_dir() else "a file, not a folder"
        kind = kind if path.is_dir() or path.is_file() else "a device or a pipe"
        raise FileExistsError(f"{path} is {kind}; choose another name")
    home = nearest if nearest.is_dir() else nearest.parent
    if not os.access(home, os.W_OK | os.X_OK):
        raise PermissionError(f"cannot write in {home}; choose another place")
    if not force and (path.is_file() or (path.is_dir() and _contents(path))):
        raise FileExistsError(
            f"{path} exists already; choose another name, or replace it with --force (force=True)"
        )


@contextlib.contextmanager
def new_file(path: Path, force: bool) -> Iterator[Path]:
    """Gives the place to write. Files that are put beside it go beside `path`, at the same time.

    The folder above theirs is for scratch files.
    """
    with _staging(path, path.parent, force) as work:
        draft = work / NEW / path.name
        yield draft
        files = _flush(work / NEW)
        check_output(path, force)
        if files == [draft]:
            draft.replace(path)
        else:
            swap_in(path.parent, work, [])


@contextlib.contextmanager
def new_folder(path: Path, force: bool, replaced: Sequence[str]) -> Iterator[Path]:
    """Gives the folder to fill. In one that exists, only the files that match `replaced` go."""
    with _staging(path, path if path.is_dir() else path.parent, force) as work:
        yield work / NEW
        _flush(work / NEW)
        check_output(path, force)
        if not path.exists():
            (work / NEW).rename(path)
        elif work.parent.parent == path:
            swap_in(path, work, [file.relative_to(path) for file in matching(path, replaced)])
        else:
            raise FileExistsError(f"{path} appeared while it was being written; run this again")


def matching(folder: Path, patterns: Sequence[str]) -> list[Path]:
    """The files in `folder` that these glob patterns name. Hidden ones are never a model's."""
    files = {file for pattern in patterns for file in folder.glob(pattern)}
    return sorted(file for file in files if file.is_file() and not file.name.startswith("."))


@contextlib.contextmanager
def _staging(path: Path, parent: Path, force: bool) -> Iterator[Path]:
    """A hidden folder on the output's file system. What a killed run left there is cleared up."""
    check_output(path, force)
    staging = parent / _staging_name(path)
    staging.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(staging / "lock", timeout=0)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise FileExistsError(f"another process is writing {path}; wait for it") from None
    work = staging / "work"
    try:
        _clear(parent, work)
        check_output(path, force)
        (work / NEW).mkdir(parents=True)
        yield work
    finally:
        try:
            _clear(parent, work)  # if this fails, the model may still be in there, so it stays
            shutil.rmtree(staging, ignore_errors=True)
        finally:
            lock.release()


def recover(path: Path, force: bool) -> None:
    """Settles what a killed run left of its swap."""
    parent = path if path.is_dir() else path.parent
    if (parent / _staging_name(path)).exists():
        with _staging(path, parent, force):
            pass


def _staging_name(path: Path) -> str:
    name = os.fsdecode(os.fsencode(path.absolute().name)[:200])  # A name may have 255 bytes.
    return f".{name}{_STAGING_SUFFIX}"


def _clear(folder: Path, work: Path) -> None:
    """The rename comes first, since a half-removed swap would look like one to undo."""
    trash = work.with_name("trash")
    shutil.rmtree(trash, ignore_errors=True)
    if work.exists():
        settle(folder, work)
        work.rename(trash)
        shutil.rmtree(trash, ignore_errors=True)


@contextlib.contextmanager
def reporting_write_errors(path: Path, *kinds: type[Exception]) -> Iterator[None]:
    """Libraries report a full disk in their own ways, and name our scratch file if any."""
    caught: tuple[type[Exception], ...] = (OSError, *kinds)
    try:
        yield
    except caught as error:
        if isinstance(error, SourceChangedError):
            raise
        reason = getattr(error, "strerror", None) or error
        raise OSError(f"cannot write {path} ({reason}); check that its disk has room") from error


def _contents(folder: Path) -> list[Path]:
    return [entry for entry in folder.iterdir() if not entry.name.endswith(_STAGING_SUFFIX)]


def _flush(folder: Path) -> list[Path]:
    """Without this, a power cut could leave the new names on empty files. Returns the files."""
    files = [file for file in folder.rglob("*") if file.is_file()]
    for file in files:
        with file.open("r+b") as opened:
            os.fsync(opened.fileno())
    return files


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
