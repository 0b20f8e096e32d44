"""A model's folder: finding it, and reading its configuration and tokenizer."""

import contextlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils.tqdm import disable_progress_bars

from ..raw_files import refuse_lfs_pointer

# By name, since these are copied into an output, and replaced there.
_VOCABULARY_TEXTS = ("tokenizer.json", "tekken.json", "vocab.json", "vocab.txt")
_BINARY_FILES = ("tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "tiktoken.model")
TOKENIZER_FILES = (
    *_VOCABULARY_TEXTS,
    *_BINARY_FILES,
    *("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "merges.txt"),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"),
)
CONFIG_FILES = ("config.json", "generation_config.json", "hf_quant_config.json")


class Folder:
    """A local folder, or a Hub repository whose files are fetched as they are asked for."""

    def __init__(self, name_or_path: str | os.PathLike[str]) -> None:
        self.name = os.fspath(name_or_path)
        self.path = Path(self.name).expanduser()
        self._is_local = self.path.exists() or not isinstance(name_or_path, str)
        if self.path.is_file():
            raise ValueError(f"{self.name} is a file, but not a .gguf; give the model's folder")
        if not self._is_local:
            patterns = [*CONFIG_FILES, *TOKENIZER_FILES, "*.index.json"]
            with self._reporting_hub_errors(), disable_progress_bars():
                self.path = Path(
                    huggingface_hub.snapshot_download(self.name, allow_patterns=patterns)
                )
        if not (self.path / "config.json").is_file():
            raise FileNotFoundError(f"cannot find the model {self.name}: it has no config.json")

    def fetch(self, name: str) -> Path:
        """Where a large file is, if the model has it. A download shows its progress."""
        if not self._is_local and not (self.path / name).is_file():
            with (
                self._reporting_hub_errors(),
                contextlib.suppress(hub_errors.RemoteEntryNotFoundError),
            ):
                # The snapshot's folder is named for its commit.
                huggingface_hub.hf_hub_download(self.name, name, revision=self.path.name)
        return self.path / name

    @contextlib.contextmanager
    def _reporting_hub_errors(self) -> Iterator[None]:
        try:
            yield
        except hub_errors.HFValidationError:
            raise FileNotFoundError(
                f"cannot find the model {self.name!r}: it is neither a folder nor a Hub name"
            ) from None
        except (hub_errors.HfHubHTTPError, hub_errors.LocalEntryNotFoundError) as error:
            raise FileNotFoundError(
                f"cannot find the model {self.name!r} as a folder or on the Hugging Face Hub; "
                "check its name, your connection and, if it is gated or private, `hf auth login`"
            ) from error

    def configs(self) -> tuple[Any, Any]:
        """The model's configuration, and that for generation or None."""
        from transformers import CONFIG_MAPPING, AutoConfig, GenerationConfig

        model_type = self.settings().get("model_type")
        if not isinstance(model_type, str) or model_type not in CONFIG_MAPPING:
            raise ValueError(
                f"{self.name} has the model_type {model_type!r}, which "
                "transformers does not know; upgrade it, since a model's own code is never run"
            )
        with self._clean_copy(CONFIG_FILES) as clean:
            config = AutoConfig.from_pretrained(clean, trust_remote_code=False)
            has_own = (clean / "generation_config.json").is_file()
            return config, GenerationConfig.from_pretrained(clean) if has_own else None

    def settings(self) -> dict[str, Any]:
        return read_json(self.path / "config.json")

    def vocabulary(self) -> "FolderVocabulary | None":
        has_one = self._matching([*_VOCABULARY_TEXTS, *_BINARY_FILES])
        return FolderVocabulary(self) if has_one else None

    def _copy(self, patterns: Sequence[str], target: Path) -> None:
        """Text loses its byte-order mark and CRLF on the way, which transformers trips over."""
        for file in self._matching(patterns):
            copy = target / file.relative_to(self.path)
            copy.parent.mkdir(exist_ok=True)
            if file.name in _BINARY_FILES:
                refuse_lfs_pointer(file)
                shutil.copyfile(file, copy)
            else:
                copy.write_text(read_text(file), encoding="utf-8", newline="\n")

    @contextlib.contextmanager
    def _clean_copy(self, patterns: Sequence[str]) -> Iterator[Path]:
        with tempfile.TemporaryDirectory() as name:
            clean = Path(name)
            self._copy(patterns, clean)
            try:
                yield clean
            except Exception as error:  # transformers and tokenizers raise many kinds
                for file in clean.glob("*.json"):
                    read_json(self.path / file.name)
                reason = " ".join(str(error).replace(name, self.name).split())
                raise ValueError(f"transformers cannot read {self.name}: {reason}") from error

    def _matching(self, patterns: Sequence[str]) -> set[Path]:
        files = {file for pattern in patterns for file in self.path.glob(pattern)}
        return {file for file in files if not file.name.startswith(".")}


@dataclass(frozen=True)
class FolderVocabulary:
    folder: Folder

    def load(self) -> Any:
        from transformers import AutoTokenizer

        with self.folder._clean_copy([*CONFIG_FILES, *TOKENIZER_FILES]) as clean:
            return AutoTokenizer.from_pretrained(clean, trust_remote_code=False)

    def save(self, folder: Path) -> None:
        for file in self.folder._matching(TOKENIZER_FILES):
            if file.suffix == ".json":
                read_json(file)  # a damaged one is not passed on
        self.folder._copy(TOKENIZER_FILES, folder)


def read_text(path: Path) -> str:
    refuse_lfs_pointer(path)
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text; save it as UTF-8") from None


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(read_text(path))
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise ValueError(f"{path} must hold a JSON object, but holds a {type(value).__name__}")
    return value
