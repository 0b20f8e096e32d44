"""Finds a GGUF model on the Hub by its name, and downloads its files."""

import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from ...display import printable
from ..hub import Repository
from ..output import is_gguf
from .header import part_names, read_start
from .reading import preview

_HUB_NAME = re.compile(
    r"(?P<repository>\w[\w.-]*/\w[\w.-]*)(?:/(?P<file>([^/.][^/]*/)*[^/]+\.gguf)|:(?P<tag>[^:]+))",
    re.IGNORECASE,
)
# These files go beside a model: its image encoder, its draft layers and calibration statistics.
_COMPANION = re.compile(r"mmproj|^mtp-|^imatrix|imatrix\.gguf$", re.IGNORECASE)
_HEADER_BYTES = 1 << 26  # The largest vocabularies take about 16 MB.


def split_hub_name(name: str) -> tuple[str, str | None, str | None] | None:
    """Splits "org/repo/path/file.gguf" or "org/repo:TAG" into (repository, file, tag)."""
    match, path = _HUB_NAME.fullmatch(name), Path(name)
    if match is None or path.exists() or (match["file"] and path.parent.is_dir()):
        return None
    return match["repository"], match["file"], match["tag"]


def find_tagged(repository: Repository, tag: str) -> str:
    """Returns the file that llama.cpp's "org/repo:TAG" names, from the cache if the Hub fails."""
    cached = repository.cached_files()
    has_fallback = bool(_tagged(_models(cached), tag))
    files = repository.list_files(repository.options.revision, has_fallback, f"a {tag} file")
    return choose(repository.name, cached if files is None else files, tag)


def choose(name: str, files: Collection[str], tag: str | None = None) -> str:
    """Returns the first file of the one model that fits the tag. Raises with the choices."""
    models = _models(files)
    found = models if tag is None else _tagged(models, tag)
    if len(found) == 1:
        return found[0]
    if not models:
        raise FileNotFoundError(f"cannot find the model {name}: it has no GGUF file of a model")
    problem = f"{len(found) or 'no'} GGUF models" + (f" tagged {tag}" if tag else "")
    raise (ValueError if found else FileNotFoundError)(
        f"{name} has {problem}; name one as {name}:TYPE or {name}/FILE, of "
        + printable(", ".join(found or models))
    )


def _models(files: Collection[str]) -> list[str]:
    own = [file for file in files if is_gguf(file) and not _COMPANION.search(Path(file).name)]
    return sorted(file for file in own if file == next(part_names(file)))


def _tagged(models: list[str], tag: str) -> list[str]:
    word = re.compile(rf"(^|[-._/]){re.escape(tag)}($|[-./])", re.IGNORECASE)
    found = [file for file in models if word.search(file)]
    # Unsloth's UD-Q4_K_M is another model than the Q4_K_M beside it.
    return [file for file in found if f"ud-{tag.lower()}" not in file.lower()] or found


def download(
    repository: Repository, file: str, mxfp6_proposal: bool, check: Callable[[Any], None] | None
) -> Path:
    """Downloads all parts of a model. First, `check` gets a skeleton made from its header alone."""
    first, *others = part_names(file)
    if check and not repository.is_cached(first):
        source = f"{repository.name}/{file}"
        with repository.opening(first, _HEADER_BYTES) as stream:
            start = read_start(stream, source, mxfp6_proposal)
        if start is not None:
            check(preview(*start, source))
    path = repository.download(first, repository.options.revision)
    snapshot = path.parents[first.count("/")]  # Its folder is named after its commit.
    for name in others:
        if not (snapshot / name).is_file():
            repository.download(name, snapshot.name)
    return path
