"""A model's config and tokenizer files, read together so that a later edit cannot mix versions."""

import contextlib
import json
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any

from ..raw_files import refuse_lfs_pointer
from . import kimi

# These lists avoid broad patterns, since saving copies or overwrites every file that they match.
_BINARY_FILES = ("tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "tiktoken.model")
VOCABULARY_FILES = ("tokenizer.json", "tekken.json", "vocab.json", "vocab.txt", *_BINARY_FILES)
TOKENIZER_FILES = (
    *VOCABULARY_FILES,
    *("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "merges.txt"),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"),
    *kimi.CODE_FILES,
)
PROCESSOR_FILES = (
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
)
ADAPTER_FILE = "adapter_config.json"
CONFIG_FILES = ("config.json", "generation_config.json", "hf_quant_config.json")
SMALL_FILES = (*CONFIG_FILES, *TOKENIZER_FILES, *PROCESSOR_FILES, ADAPTER_FILE)


@dataclass(frozen=True)
class Texts:
    name: str  # The model's name, for error messages.
    folder: Path
    contents: dict[str, bytes]  # Keys are paths relative to the folder.

    def matching(self, patterns: Sequence[str]) -> list[str]:
        return [name for name in self.contents if any(map(PurePath(name).match, patterns))]

    def text(self, name: str) -> str:
        """Returns the text without a byte-order mark or CRLF, which transformers cannot parse."""
        try:
            return self._bytes(name).decode("utf-8-sig").replace("\r\n", "\n")
        except UnicodeDecodeError:
            raise ValueError(f"{self.folder / name} is not UTF-8 text; save it as UTF-8") from None

    def json(self, name: str) -> dict[str, Any]:
        try:
            value = json.loads(self.text(name))
        except (json.JSONDecodeError, RecursionError) as error:
            raise ValueError(f"{self.folder / name} is not valid JSON: {error}") from None
        if not isinstance(value, dict):
            kind = type(value).__name__
            raise ValueError(f"{self.folder / name} must hold a JSON object, but holds a {kind}")
        return value

    def save(self, patterns: Sequence[str], target: Path) -> None:
        self._check(patterns)  # Do not copy a damaged file.
        self._copy(patterns, target)

    @contextlib.contextmanager
    def for_transformers(self, patterns: Sequence[str]) -> Iterator[Path]:
        """Yields a temporary folder of the matching files. Errors in the block raise ValueError."""
        with tempfile.TemporaryDirectory() as name:
            self._copy(patterns, Path(name))
            try:
                yield Path(name)
            except Exception as error:  # transformers and tokenizers raise many types.
                self._check(patterns)
                reason = " ".join(str(error).replace(name, self.name).split())
                raise ValueError(f"transformers cannot read {self.name}: {reason}") from error

    def _bytes(self, name: str) -> bytes:
        refuse_lfs_pointer(self.folder / name, self.contents[name])
        return self.contents[name]

    def _check(self, patterns: Sequence[str]) -> None:
        for name in self.matching(patterns):
            if name.endswith(".json"):
                self.json(name)

    def _copy(self, patterns: Sequence[str], target: Path) -> None:
        for name in self.matching(patterns):
            (target / name).parent.mkdir(exist_ok=True)
            data = self._bytes(name) if name in _BINARY_FILES else self.text(name).encode()
            (target / name).write_bytes(data)


@dataclass(frozen=True)
class FolderVocabulary:
    texts: Texts

    def load(self) -> Any:
        from transformers import AutoTokenizer

        if "tiktoken.model" in self.texts.contents and kimi.is_kimi(self.texts):
            with self.texts.for_transformers(TOKENIZER_FILES) as folder:
                return kimi.load_tokenizer(folder)
        with self.texts.for_transformers([*CONFIG_FILES, *TOKENIZER_FILES]) as folder:
            return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)

    def save(self, folder: Path) -> None:
        self.texts.save(TOKENIZER_FILES, folder)
