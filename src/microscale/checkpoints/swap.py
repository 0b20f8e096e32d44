"""Replaces several files of a folder at once, so that a reader finds all the old or all the new.

No system call does that, but one can replace a symbolic link. So every name in the folder first
becomes a link through `work/current`, which points at the old files. Turning that one link to the
new files is the commit. `settle` then moves the real files into place. Each step leaves what a
reader sees unchanged, so even SIGKILL leaves a whole model.

On a file system without links, the old files are moved aside instead. There an error or Ctrl-C
puts them back, and after SIGKILL the next write to the folder does.
"""

import os
from collections.abc import Collection
from pathlib import Path

NEW, _OLD, _CURRENT = "draft", "old", "current"


def swap_in(folder: Path, work: Path, stale: Collection[Path]) -> None:
    """Puts the files of `work / NEW` in `folder`, and removes those named in `stale`.

    `work` is on the folder's file system. Whatever happens, the caller must `settle` afterwards.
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
            through = os.path.relpath(work.resolve() / _CURRENT / name, _parent(folder / name))
            _point(folder / name, through, work)
        _point(work / _CURRENT, NEW, work)
    else:
        for name in reversed(old):
            (folder / name).replace(work / _OLD / name)
        (work / _CURRENT).touch()
    settle(folder, work)


def settle(folder: Path, work: Path) -> None:
    """Finishes a swap that was committed, and undoes any other. It can be run again."""
    current = work / _CURRENT
    is_committed = current.exists() and current.resolve().name != _OLD
    side = work / (NEW if is_committed else _OLD)
    names = {*_files(work / NEW), *_files(work / _OLD)}
    for name in _config_last(_files(side)):
        (side / name).replace(folder / name)
    for link in (folder / name for name in names):  # those that only the other side had
        if link.is_symlink() and link.resolve().is_relative_to(work.resolve()):
            link.unlink()


def _keep_by_links(folder: Path, work: Path, names: list[Path]) -> bool:
    """Gives the old files second names under `work`, if the file system has links."""
    try:
        (work / _CURRENT).symlink_to(_OLD)
        for name in names:
            if (folder / name).is_symlink():  # a relative one would break in another folder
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
    (work / "link").symlink_to(target)
    (work / "link").replace(link)


def _parent(path: Path) -> Path:
    return path.parent.resolve()


def _files(root: Path) -> list[Path]:
    return [file.relative_to(root) for file in root.rglob("*") if not file.is_dir()]


def _config_last(names: Collection[Path]) -> list[Path]:
    """Without links, a missing config.json keeps a mixture from being loaded."""
    return sorted(names, key=lambda name: (name.name == "config.json", name))
