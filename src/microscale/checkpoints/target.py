"""The destination of a save, and the checks that writing there destroys nothing."""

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
    engine: str = "vllm"  # The engine whose key names a folder gets, where engines differ.
    recipe: str | None = None  # The recipe's TOML text, to be saved beside the model.
    keeps_tokenizer: bool = False  # If True, tokenizer and processor files in `path` are kept.

    @property
    def is_gguf(self) -> bool:
        return is_gguf(self.path)

    @property
    def recipe_path(self) -> Path:
        return self.path.with_suffix(".recipe.toml") if self.is_gguf else self.path / "recipe.toml"

    def replaced_patterns(self) -> list[str]:
        """Returns glob patterns for the files of the model that is in the folder now.

        A tokenizer with no model beside it is not listed, since it may be meant for the new model.
        """
        patterns = [*CONFIG_FILES, *SHARD_FILES, *map(glob.escape, _indexed_shards(self.path))]
        if not self.keeps_tokenizer and matching(self.path, patterns):
            patterns += [*TOKENIZER_FILES, *PROCESSOR_FILES]
        return patterns


def check_target(
    name: str | os.PathLike[str], force: bool, packed: bool, engine: str = "vllm"
) -> Target:
    """Validates the output path and options before any work starts."""
    if not os.fspath(name):
        raise ValueError("the output's name is empty; name a folder, or a file ending in .gguf")
    path = Path(name).expanduser()
    if ".." in path.parts:  # Otherwise "missing/../m" would pass as new even if "m" exists.
        path = path.resolve() if path.name == ".." else path.parent.resolve() / path.name
    if packed and not is_gguf(path):
        raise ValueError(f"packed blocks are a choice for GGUF, but {path} does not end in .gguf")
    if engine not in ENGINES:
        raise ValueError(f"target is {engine!r}, but must be one of {', '.join(ENGINES)}")
    if engine != ENGINES[0] and is_gguf(path):
        raise ValueError(f"target {engine} is a choice for folders, but {path} ends in .gguf")
    check_output(path, force)
    recover(path, force)  # Renames files, so it must run before the source is opened.
    return Target(path, force, packed, engine)


def refuse_lossy_overwrite(target: Target, source: Checkpoint, loss: str | None) -> None:
    """Raises if the save would overwrite its own source and lose what `loss` describes."""
    output, original = target.path, Path(source.name).expanduser()
    # Compare directory entries, since the source's files may have other names or be links.
    read = {_entry(hop) for file in source.files for hop in _link_chain(file.absolute_path)}
    replaced = [output] if target.is_gguf else matching(output, target.replaced_patterns())
    unread = [path for path in replaced if not os.path.lexists(path) or _entry(path) not in read]
    removes_source = len(unread) < len(replaced)
    if unread and removes_source:
        loss = loss or f"{unread[0].name}, which is not read, would be removed"
    is_same = original.exists() and output.exists() and original.samefile(output)
    if loss and (is_same or removes_source):
        raise ValueError(
            f"{output} exists already, and is the original; even --force keeps that, since "
            f"{loss}. Choose another name"
        )


def _link_chain(path: Path) -> list[Path]:
    """Returns the path, and every path that its chain of symbolic links passes through."""
    hops = [path]
    while hops[-1].is_symlink() and hops[-1].exists():
        hops.append(hops[-1].parent / hops[-1].readlink())
    return [hop for hop in hops if os.path.lexists(hop)]


def _entry(path: Path) -> tuple[int, int, int]:
    """Identifies a directory entry. A hard link in another folder is a different entry."""
    folder = path.parent.stat()
    return folder.st_dev, folder.st_ino, path.lstat().st_ino


def _indexed_shards(folder: Path) -> set[str]:
    """Returns the shards that the folder's index lists, so that none is left behind when saving."""
    try:
        names = set(json.loads((folder / INDEX).read_bytes())["weight_map"].values())
        return {name for name in names if name.endswith(".safetensors") and "/" not in name}
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return set()  # A damaged model can be replaced too.
