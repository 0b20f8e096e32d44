"""Where a model is to be written, and the check that writing there destroys nothing."""

import glob
import json
import os
from dataclasses import dataclass
from pathlib import Path

from .checkpoint import Checkpoint
from .folders.shards import INDEX, SHARD_FILES
from .folders.texts import CONFIG_FILES, PROCESSOR_FILES, TOKENIZER_FILES
from .output import check_output, is_gguf, matching, recover

ENGINES = ("vllm", "sglang")


@dataclass(frozen=True)
class Target:
    path: Path
    force: bool = False
    packed: bool = False
    engine: str = "vllm"  # whose key names a folder gets, where the engines' differ
    recipe: str | None = None  # TOML, to be written together with the model
    keeps_tokenizer: bool = False  # leaves a folder's own tokenizer and processor alone

    @property
    def is_gguf(self) -> bool:
        return is_gguf(self.path)

    @property
    def recipe_path(self) -> Path:
        return self.path.with_suffix(".recipe.toml") if self.is_gguf else self.path / "recipe.toml"

    def replaced_patterns(self) -> list[str]:
        """The files of the model that is in the folder now.

        A tokenizer with no model beside it was put there for this one.
        """
        patterns = [*CONFIG_FILES, *SHARD_FILES, *map(glob.escape, _indexed_shards(self.path))]
        if not self.keeps_tokenizer and matching(self.path, patterns):
            patterns += [*TOKENIZER_FILES, *PROCESSOR_FILES]
        return patterns


def check_target(
    name: str | os.PathLike[str], force: bool, packed: bool, engine: str = "vllm"
) -> Target:
    """Finds a caller's mistakes before any work."""
    if not os.fspath(name):
        raise ValueError("the output's name is empty; name a folder, or a file ending in .gguf")
    path = Path(name).expanduser()
    if ".." in path.parts:  # or making the parents of missing/../m would turn it into m
        path = path.resolve() if path.name == ".." else path.parent.resolve() / path.name
    if packed and not is_gguf(path):
        raise ValueError(f"packed blocks are a choice for GGUF, but {path} does not end in .gguf")
    if engine not in ENGINES:
        raise ValueError(f"target is {engine!r}, but must be one of {', '.join(ENGINES)}")
    if engine != ENGINES[0] and is_gguf(path):
        raise ValueError(f"target {engine} is a choice for folders, but {path} ends in .gguf")
    check_output(path, force)
    recover(path, force)  # This renames files, so it must come before the source is opened.
    return Target(path, force, packed, engine)


def replaces_source(target: Target, source: Checkpoint) -> bool:
    """Whether writing would remove a file that the source is read from, under whatever name."""
    original = Path(source.name).expanduser()
    if original.exists() and target.path.exists() and original.samefile(target.path):
        return True
    replaced = (
        [target.path] if target.is_gguf else matching(target.path, target.replaced_patterns())
    )
    needed = {_entry(hop) for file in source.files for hop in _hops(file.absolute_path)}
    return any(_entry(path) in needed for path in replaced if os.path.lexists(path))


def keep_source(target: Target, source: Checkpoint, loss: str | None) -> None:
    """Refuses to replace the source by something that holds less. `loss` says what is lost."""
    if not target.is_gguf:
        read = {_entry(hop) for file in source.files for hop in _hops(file.absolute_path)}
        replaced = matching(target.path, target.replaced_patterns())
        unread = [path.name for path in replaced if _entry(path) not in read]
        if unread and any(_entry(path) in read for path in replaced):
            loss = loss or f"{unread[0]}, which is not read, would be removed"
    if loss and replaces_source(target, source):
        raise ValueError(
            f"{target.path} exists already, and is the original; even --force keeps that, since "
            f"{loss}. Choose another name"
        )


def _hops(path: Path) -> list[Path]:
    """A file's name, and each name that its symbolic links lead through."""
    hops = [path]
    while hops[-1].is_symlink() and hops[-1].exists():
        hops.append(hops[-1].parent / hops[-1].readlink())
    return [hop for hop in hops if os.path.lexists(hop)]


def _entry(path: Path) -> tuple[int, int, int]:
    """Identifies a name in a folder. A hard link in another folder outlives it, and so differs."""
    folder = path.parent.stat()
    return folder.st_dev, folder.st_ino, path.lstat().st_ino


def _indexed_shards(folder: Path) -> set[str]:
    """Publishers name shards in many ways, and engines load every one that they find."""
    try:
        names = set(json.loads((folder / INDEX).read_bytes())["weight_map"].values())
        return {name for name in names if name.endswith(".safetensors") and "/" not in name}
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return set()  # a damaged model can be replaced too
