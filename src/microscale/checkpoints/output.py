"""Atomic output: a file or a folder appears complete, or not at all.

No system call replaces several files at once, but one can replace a symbolic link. So `swap_in`
first turns every name in the folder into a link through `work/current`, which points at the old
files. Pointing that one link at the new files is the commit, and `settle` then moves the real files
into place. A reader sees a complete model after every step, even after SIGKILL.

On a file system without links, the old files are moved aside instead. An error or Ctrl-C puts them
back at once, and after SIGKILL the next write to the folder does.
"""

import contextlib
import os
import shutil
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import filelock

from .raw_files import SourceChangedError

_STAGING_SUFFIX = ".microscale-partial"
NEW, _OLD, _CURRENT = "draft", "old", "current"


def is_gguf(path: str | os.PathLike[str]) -> bool:
    return os.fspath(path).lower().endswith(".gguf")


def check_output(path: Path, force: bool) -> None:
    """Raises if `path` cannot be written, or if it exists and `force` is False."""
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
    """Yields a temporary path to write. On success, its folder's files move to `path`'s folder.

    The caller may put scratch files in the parent of that temporary folder.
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
    """Yields a temporary folder. On success, its files replace `path`'s that match `replaced`."""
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
    """Returns the files in `folder` that match the glob patterns, except hidden files."""
    files = {file for pattern in patterns for file in folder.glob(pattern)}
    return sorted(file for file in files if file.is_file() and not file.name.startswith("."))


@contextlib.contextmanager
def _staging(path: Path, parent: Path, force: bool) -> Iterator[Path]:
    """Yields a locked, hidden folder beside the output, after cleaning up any killed run."""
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
            _clear(parent, work)  # If this raises, keep `staging`: it may hold the model.
            shutil.rmtree(staging, ignore_errors=True)
        finally:
            lock.release()


def recover(path: Path, force: bool) -> None:
    """Finishes or undoes the file replacement of an earlier write to `path` that was killed."""
    parent = path if path.is_dir() else path.parent
    if (parent / _staging_name(path)).exists():
        with _staging(path, parent, force):
            pass


def journal_folder(path: Path) -> Path:
    """Names the folder for an unfinished calibration: in the output, or beside it if it is new."""
    name = _staging_name(path).removeprefix(".").removesuffix(_STAGING_SUFFIX)
    beside = path.parent / f"{name}.calibration{_STAGING_SUFFIX}"
    # The output may have been made since that calibration was interrupted.
    return path / beside.name if path.is_dir() and not beside.exists() else beside


def _staging_name(path: Path) -> str:
    name = os.fsdecode(os.fsencode(path.absolute().name)[:200])  # A name may have 255 bytes.
    return f".{name}{_STAGING_SUFFIX}"


def _clear(folder: Path, work: Path) -> None:
    """Removes `work`, renaming it first: if half deleted, it could mislead a later `settle`."""
    trash = work.with_name("trash")
    shutil.rmtree(trash, ignore_errors=True)
    if work.exists():
        settle(folder, work)
        work.rename(trash)
        shutil.rmtree(trash, ignore_errors=True)


@contextlib.contextmanager
def reporting_write_errors(path: Path, *kinds: type[Exception]) -> Iterator[None]:
    """Turns write errors into an OSError that names the output, not its temporary file."""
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
    """Fsyncs and returns the folder's files, so that a power cut cannot leave them empty."""
    files = [file for file in folder.rglob("*") if file.is_file()]
    for file in files:
        with file.open("r+b") as opened:
            os.fsync(opened.fileno())
    return files


@contextlib.contextmanager
def background_fsync() -> Iterator[Callable[[Path], None]]:
    """Yields a function that starts an fsync in the background, to overlap it with encoding."""
    started: list[Future[None]] = []
    with ThreadPoolExecutor(1) as worker:

        def flush(file: Path) -> None:
            if not started or started[-1].done():
                descriptor = os.open(file, os.O_RDWR)
                started.append(worker.submit(os.fsync, descriptor))
                started[-1].add_done_callback(lambda _: os.close(descriptor))

        yield flush
    for future in started:
        future.result()  # The kernel reports a failed write only to the first fsync.


def swap_in(folder: Path, work: Path, stale: Collection[Path]) -> None:
    """Moves the files of `work / NEW` into `folder` atomically, and removes those in `stale`.

    `work` must be on the folder's file system. The caller must call `settle` even after an error.
    """
    names = {*stale, *_files(work / NEW)}
    if blocked := [name for name in names if (folder / name).is_dir()]:
        raise IsADirectoryError(f"{folder / blocked[0]} is a folder; move it away")
    for name in names:
        (work / _OLD / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).parent.mkdir(exist_ok=True)
    old = [name for name in _config_last(names) if os.path.lexists(folder / name)]

    if _keep_by_links(folder, work, old):
        for name in names:
            link = folder / name
            through = os.path.relpath(work.resolve() / _CURRENT / name, link.parent.resolve())
            _point(link, through, work)
        _point(work / _CURRENT, NEW, work)
    else:
        for name in reversed(old):
            (folder / name).replace(work / _OLD / name)
        (work / _CURRENT).touch()
    settle(folder, work)


def settle(folder: Path, work: Path) -> None:
    """Finishes a committed `swap_in`, or undoes an uncommitted one. Safe to call twice."""
    current = work / _CURRENT
    is_committed = current.exists() and current.resolve().name != _OLD
    side = work / (NEW if is_committed else _OLD)
    names = {*_files(work / NEW), *_files(work / _OLD)}
    for name in _config_last(_files(side)):
        (side / name).replace(folder / name)
    for link in (folder / name for name in names):  # Remove links that now lead nowhere.
        if link.is_symlink() and link.resolve().is_relative_to(work.resolve()):
            link.unlink()


def _keep_by_links(folder: Path, work: Path, names: list[Path]) -> bool:
    """Links the old files into `work`. Returns False if the file system has no links."""
    try:
        (work / _CURRENT).symlink_to(_OLD)
        for name in names:
            if (folder / name).is_symlink():  # A relative link would break in another folder.
                (work / _OLD / name).symlink_to((folder / name).resolve())
            else:
                (work / _OLD / name).hardlink_to(folder / name)
    except OSError:
        (work / _CURRENT).unlink(missing_ok=True)
        for name in names:
            (work / _OLD / name).unlink(missing_ok=True)
        return False
    return True


def _point(link: Path, target: str, work: Path) -> None:
    """Creates or retargets a symbolic link atomically."""
    (work / "link").symlink_to(target)
    (work / "link").replace(link)


def _files(root: Path) -> list[Path]:
    return [file.relative_to(root) for file in root.rglob("*") if not file.is_dir()]


def _config_last(names: Collection[Path]) -> list[Path]:
    """Sorts config.json last, so that a half-moved folder has none and cannot be loaded."""
    return sorted(names, key=lambda name: (name.name == "config.json", name))
