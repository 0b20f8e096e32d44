"""Downloads files from the Hugging Face Hub, with retries and errors that name the cause."""

import contextlib
import functools
import os
import time
import warnings
from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]
from huggingface_hub.utils.tqdm import disable_progress_bars

from .output import is_gguf

_TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)
_RETRY_SECONDS = (0.5, 2, 8)
_TIMEOUT_SECONDS = 10
_WEIGHTS = "model.safetensors"
_NEVER_SENT = (errors.OfflineModeIsEnabled, errors.HFValidationError)


@dataclass(frozen=True)
class HubOptions:
    """The Hub options of transformers' `from_pretrained`, with the same meanings."""

    revision: str | None = None
    token: str | bool | None = field(default=None, repr=False)
    cache_dir: str | os.PathLike[str] | None = None

    def check_local(self, name: str) -> None:
        if self.revision not in (None, "main"):
            raise ValueError(
                f"{name} is on this machine, so it has no revision {self.revision!r}; "
                "leave that out, or give the model's name on the Hub"
            )


class OnlyGgufError(FileNotFoundError):
    """A Hub repository was opened as a folder, but its models are GGUF files."""

    def __init__(self, name: str, files: Collection[str]) -> None:
        super().__init__(f"cannot find the model {name} as safetensors: it has only GGUF files")
        self.files = files


class Repository:
    """A model's repository on the Hub, with the cache that transformers also uses."""

    def __init__(self, name: str, options: HubOptions) -> None:
        self.name, self.options = name, options
        self.is_reachable = True  # Whether the Hub answered the last listing, even with an error.
        self._cache = Path(options.cache_dir or huggingface_hub.constants.HF_HUB_CACHE).expanduser()

    def download(self, name: str, revision: str | None) -> Path:
        """Downloads with retries, since huggingface_hub retries a failed HEAD but not every GET."""
        options: dict[str, Any] = {"revision": revision, "token": self.options.token}
        download = functools.partial(
            huggingface_hub.hf_hub_download, self.name, name, cache_dir=self._cache, **options
        )
        try:
            return Path(_retrying(download, _is_transient))
        except Exception as error:  # The HTTP client has exception types of its own.
            if isinstance(error, OSError) and error.errno:
                raise  # This is a local failure, such as a full disk.
            raise self._explained(error, name) from error

    def list_files(self, revision: str | None, has_fallback: bool, what: str) -> set[str] | None:
        """Lists the repository. Returns None if the Hub fails, but the cache has `what`."""
        options: dict[str, Any] = {"revision": revision, "token": self.options.token}
        listing = functools.partial(huggingface_hub.list_repo_files, self.name, **options)

        def is_worth_retrying(error: Exception) -> bool:
            is_lost = not _status(error) and not isinstance(error, _NEVER_SENT)
            return _is_transient(error) or (is_lost and not has_fallback)

        try:
            return set(_retrying(listing, is_worth_retrying))
        except Exception as error:
            if has_fallback:
                self.is_reachable = _status(error) is not None
                return None
            raise self._explained(error, what) from error

    def is_cached(self, name: str) -> bool:
        return isinstance(self._look_up(name), str)

    def lacks(self, name: str) -> bool:
        """Whether the cache remembers that the repository has no such file."""
        return not isinstance(self._look_up(name), str | None)

    def _look_up(self, name: str) -> object:
        revision = self.options.revision
        return huggingface_hub.try_to_load_from_cache(self.name, name, self._cache, revision)

    def cached_files(self) -> set[str]:
        folder, revision = (
            self._cache / f"models--{self.name.replace('/', '--')}",
            self.options.revision or "main",
        )
        reference = folder / "refs" / revision
        snapshot = (
            folder / "snapshots" / (reference.read_text() if reference.is_file() else revision)
        )
        return {
            path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if path.is_file()
        }

    @contextlib.contextmanager
    def opening(self, name: str, most: int) -> Iterator[Callable[[int], bytes]]:
        """Yields a `read(count)` function over the file's first `most` bytes, which are not cached.

        A failure just ends the bytes, since the download that follows retries and explains it.
        """

        def pieces() -> Generator[bytes, None, None]:
            with contextlib.suppress(Exception):  # The HTTP client has exception types of its own.
                url = huggingface_hub.hf_hub_url(self.name, name, revision=self.options.revision)
                headers = build_hf_headers(token=self.options.token) | {
                    "Range": f"bytes=0-{most - 1}"
                }
                with huggingface_hub.get_session().stream(
                    "GET", url, headers=headers, follow_redirects=True, timeout=_TIMEOUT_SECONDS
                ) as response:
                    yield from response.raise_for_status().iter_bytes()

        def read(count: int) -> bytes:
            while len(waiting) < count and (piece := next(source, None)) is not None:
                waiting.extend(piece)
            data = bytes(waiting[:count])
            del waiting[:count]
            return data

        waiting = bytearray()
        with contextlib.closing(pieces()) as source:
            yield read

    def _explained(self, error: BaseException, what: str) -> OSError:
        name, log_in = self.name, "log in with `hf auth login`, or give --token (token=)"
        if isinstance(error, errors.LocalEntryNotFoundError):
            error = error.__cause__ or error
        status = _status(error)
        if isinstance(error, errors.HFValidationError):
            message = f"cannot find the model {name!r}: it is neither a folder nor a Hub name"
        elif isinstance(error, errors.GatedRepoError):
            message = f"{name} is gated; accept its terms on its Hub page, then {log_in}"
        elif isinstance(error, errors.RevisionNotFoundError):
            message = f"{name} has no revision {self.options.revision!r}; check its Hub page"
        elif isinstance(error, errors.RemoteEntryNotFoundError):
            message = f"cannot find the model {name}: the Hub has no {what} under that name"
        elif status in (401, 403, 404):
            message = (
                f"cannot find the model {name!r} as a folder or on the Hugging Face Hub (HTTP "
                f"{status}); check its name and, if it is private, {log_in}"
            )
        elif isinstance(error, errors.OfflineModeIsEnabled):
            message = (
                f"cannot find the model {name!r}: HF_HUB_OFFLINE is set, and the cache lacks "
                f"{what}; unset it, or give --cache-dir (cache_dir=)"
            )
        elif status == 429:
            message = (
                f"the Hub limits the rate of requests (HTTP 429) for {name}; wait, or {log_in}"
            )
        elif status is not None:
            message = f"the Hub answers HTTP {status} for {name}; try again later"
        else:
            message = (
                f"cannot reach the Hub ({type(error).__name__}: {error}), and the cache lacks "
                f"{what} for {name}; check your connection"
            )
        return FileNotFoundError(message)  # Callers rely on this one type for every cause.


class Snapshot:
    """One commit of a Hub repository that holds a folder: a config.json and safetensors files."""

    def __init__(self, name: str, options: HubOptions) -> None:
        self._repository = repository = Repository(name, options)
        try:
            with disable_progress_bars():
                self.path = repository.download("config.json", options.revision).parent
        except FileNotFoundError as error:
            if isinstance(error.__cause__, errors.RemoteEntryNotFoundError):
                self._refuse_gguf(None)
            # Cached GGUF files stand for the repository only if it is known to have no folder.
            is_offline = isinstance(error.__cause__, errors.LocalEntryNotFoundError)
            if is_offline and repository.lacks("config.json"):
                self._refuse_gguf(repository.cached_files())
            raise
        has_weights = any(self.path.glob("*.safetensors"))
        try:
            self._listing = repository.list_files(self.path.name, has_weights, "its weights")
        except FileNotFoundError:
            if repository.lacks(_WEIGHTS):
                self._refuse_gguf(repository.cached_files())
            raise
        if self._listing and not any(name.endswith(".safetensors") for name in self._listing):
            if any(map(is_gguf, self._listing)):
                with contextlib.suppress(FileNotFoundError):  # The cache remembers the 404.
                    repository.download(_WEIGHTS, self.path.name)
            self._refuse_gguf(self._listing)

    def _refuse_gguf(self, files: set[str] | None) -> None:
        """Raises if there is a GGUF file among `files`. None stands for the repository's own."""
        repository = self._repository
        if files is None:
            cached = repository.cached_files()
            files = repository.list_files(repository.options.revision, bool(cached), "its weights")
            files = cached if files is None else files
        if any(map(is_gguf, files)):
            raise OnlyGgufError(repository.name, files)

    def fetch_small(self, patterns: Sequence[str]) -> None:
        names = [n for n in self._listing or () if any(fnmatchcase(n, p) for p in patterns)]
        with disable_progress_bars(), ThreadPoolExecutor(8) as pool:
            list(pool.map(self.fetch, names))
            if self._listing is None and self._repository.is_reachable:
                self._try_each([pattern for pattern in patterns if "*" not in pattern])

    def _try_each(self, names: Sequence[str]) -> None:
        """Fetches files without a listing, since downloads may work while the Hub's API is down."""
        for name in names:
            try:
                self.fetch(name)
            except FileNotFoundError as error:
                if not isinstance(error.__cause__, errors.RemoteEntryNotFoundError):
                    warnings.warn(f"only cached files are used: {error}", stacklevel=1)
                    return

    def fetch(self, name: str) -> None:
        """Downloads the file `name`, if the repository has it and the cache does not."""
        if not (self.path / name).is_file() and (self._listing is None or name in self._listing):
            self._repository.download(name, self.path.name)  # The folder is named after its commit.


def _retrying(request: Callable[[], Any], should_retry: Callable[[Exception], bool]) -> Any:
    for seconds in _RETRY_SECONDS:
        try:
            return request()
        except Exception as error:
            if not should_retry(error):
                raise
        time.sleep(seconds)
    return request()


def _is_transient(error: Exception) -> bool:
    return _status(error) in _TRANSIENT_STATUSES


def _status(error: BaseException) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)
