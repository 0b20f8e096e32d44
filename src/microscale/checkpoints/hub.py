"""Downloads files from the Hugging Face Hub, with retries and errors that name the cause."""

import functools
import os
import time
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors
from huggingface_hub.utils.tqdm import disable_progress_bars

_TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)
_RETRY_SECONDS = (0.5, 2, 8)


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


class Snapshot:
    """One commit of a Hub repository, in the cache that transformers also uses."""

    def __init__(self, name: str, options: HubOptions) -> None:
        self._name, self._options = name, options
        with disable_progress_bars():
            self.path = self._download("config.json", options.revision).parent
        self._listing = self._list_files()

    def fetch_small(self, patterns: Sequence[str]) -> None:
        names = [n for n in self._listing or () if any(fnmatchcase(n, p) for p in patterns)]
        with disable_progress_bars(), ThreadPoolExecutor(8) as pool:
            list(pool.map(self.fetch, names))
            if self._listing is None and self._is_reachable:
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
            self._download(name, self.path.name)  # A snapshot's folder is named after its commit.

    def _download(self, name: str, revision: str | None) -> Path:
        """Downloads with retries, since huggingface_hub retries a failed HEAD but not every GET."""
        cache_dir = Path(self._options.cache_dir) if self._options.cache_dir else None
        options: dict[str, Any] = {"revision": revision, "token": self._options.token}
        download = functools.partial(
            huggingface_hub.hf_hub_download, self._name, name, cache_dir=cache_dir, **options
        )
        try:
            return Path(_retrying(download, _is_transient))
        except Exception as error:  # The HTTP client has exception types of its own.
            if isinstance(error, OSError) and error.errno:
                raise  # This is a local failure, such as a full disk.
            raise self._explained(error, name) from error

    def _list_files(self) -> set[str] | None:
        """Lists the repository. Returns None if the Hub fails but the cache has weights to use."""
        has_weights = any(self.path.glob("*.safetensors"))
        options: dict[str, Any] = {"revision": self.path.name, "token": self._options.token}
        listing = functools.partial(huggingface_hub.list_repo_files, self._name, **options)

        def is_worth_retrying(error: Exception) -> bool:
            is_lost = not _status(error) and not isinstance(error, errors.OfflineModeIsEnabled)
            return _is_transient(error) or (is_lost and not has_weights)

        try:
            return set(_retrying(listing, is_worth_retrying))
        except Exception as error:
            if has_weights:
                self._is_reachable = _status(error) is not None
                return None
            raise self._explained(error, "its weights") from error

    def _explained(self, error: BaseException, what: str) -> OSError:
        name, log_in = self._name, "log in with `hf auth login`, or give --token (token=)"
        if isinstance(error, errors.LocalEntryNotFoundError):
            error = error.__cause__ or error
        status = _status(error)
        if isinstance(error, errors.HFValidationError):
            message = f"cannot find the model {name!r}: it is neither a folder nor a Hub name"
        elif isinstance(error, errors.GatedRepoError):
            message = f"{name} is gated; accept its terms on its Hub page, then {log_in}"
        elif isinstance(error, errors.RevisionNotFoundError):
            message = f"{name} has no revision {self._options.revision!r}; check its Hub page"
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
