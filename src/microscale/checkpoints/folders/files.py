"""A model's folder: finding it, and reading its configuration."""

import os
from pathlib import Path
from typing import Any

from ..output import matching
from ..raw_files import OpenFile
from .hub import HubOptions, Snapshot
from .texts import (
    ADAPTER_FILE,
    CONFIG_FILES,
    PROCESSOR_FILES,
    TOKENIZER_FILES,
    FolderVocabulary,
    Texts,
)

_SMALL_FILES = (
    *CONFIG_FILES,
    *TOKENIZER_FILES,
    *PROCESSOR_FILES,
    ADAPTER_FILE,
    "*.safetensors.index.json",
)


class Folder:
    """A local folder, or a Hub repository whose weights are fetched as they are asked for."""

    def __init__(self, name_or_path: str | os.PathLike[str], hub: HubOptions | None = None) -> None:
        self.name, hub = os.fspath(name_or_path), hub or HubOptions()
        self.path = Path(self.name).expanduser()
        self._snapshot = None
        if self.path.is_file():
            raise ValueError(f"{self.name} is a file, but not a .gguf; give the model's folder")
        if self.path.exists() or not isinstance(name_or_path, str):
            hub.check_local(self.name)
        else:
            self._snapshot = Snapshot(self.name, hub)
            self._snapshot.fetch_small(_SMALL_FILES)
            self.path = self._snapshot.path
        if not (self.path / "config.json").is_file():
            raise FileNotFoundError(f"cannot find the model {self.name}: it has no config.json")

        self.opened: list[OpenFile] = []
        contents = {
            path.relative_to(self.path).as_posix(): self.open(path).read_all()
            for path in matching(self.path, _SMALL_FILES)
        }
        self.texts = Texts(self.name, self.path, contents)

    @property
    def is_remote(self) -> bool:
        return self._snapshot is not None

    def fetch(self, name: str) -> Path:
        """Where a large file is, if the model has it. A download shows its progress."""
        if self._snapshot:
            self._snapshot.fetch(name)
        return self.path / name

    def open(self, path: Path) -> OpenFile:
        self.opened.append(OpenFile(path))
        return self.opened[-1]

    def configs(self) -> tuple[Any, Any]:
        """The model's configuration, and that for generation or None."""
        from transformers import CONFIG_MAPPING, AutoConfig, GenerationConfig

        model_type = self.settings().get("model_type")
        if not isinstance(model_type, str) or model_type not in CONFIG_MAPPING:
            raise ValueError(
                f"{self.name} has the model_type {model_type!r}, which "
                "transformers does not know; upgrade it, since a model's own code is never run"
            )
        with self.texts.for_transformers(CONFIG_FILES) as clean:
            config = AutoConfig.from_pretrained(clean, trust_remote_code=False)
            has_own = self.texts.contents.get("generation_config.json", b"").strip()
            return config, GenerationConfig.from_pretrained(clean) if has_own else None

    def settings(self) -> dict[str, Any]:
        return self.texts.json("config.json")

    def vocabulary(self) -> FolderVocabulary | None:
        return self.texts.vocabulary()
