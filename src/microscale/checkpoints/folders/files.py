"""Finds a model's folder, on this machine or on the Hugging Face Hub, and reads its config."""

import contextlib
import json
import os
from pathlib import Path
from typing import Any

from ...display import listed
from ..hub import HubOptions, Snapshot
from ..output import matching
from ..provenance import LEGAL_FILES
from ..raw_files import OpenFile
from . import texts
from .texts import CONFIG_FILES, VOCABULARY_FILES, FolderVocabulary, Texts

_SMALL_FILES = (*texts.SMALL_FILES, "*.safetensors.index.json")
# These types come with code of their own, which is a copy of an architecture in transformers.
_SAME_ARCHITECTURE = {"kimi_k2": "deepseek_v3", "minimax_m3": "minimax_m3_vl_text"}


class Folder:
    """A local folder, or a Hub repository whose weights are downloaded on demand."""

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
            with contextlib.suppress(OSError):  # A model loads without these.
                self._snapshot.fetch_small(LEGAL_FILES)
            self.path = self._snapshot.path
        if not (self.path / "config.json").is_file():
            ggufs = listed(path.name for path in self.path.glob("*.gguf"))
            hint = f"; for a GGUF model, name the file itself: {ggufs}" if ggufs else ""
            raise FileNotFoundError(
                f"cannot find the model {self.name}: it has no config.json{hint}"
            )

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
        """Returns a large file's path, after downloading it if the Hub repository has it."""
        if self._snapshot:
            self._snapshot.fetch(name)
        return self.path / name

    def open(self, path: Path) -> OpenFile:
        self.opened.append(OpenFile(path))
        return self.opened[-1]

    def configs(self) -> tuple[Any, Any]:
        """Returns the model's configuration, and its generation configuration or None."""
        from transformers import CONFIG_MAPPING, AutoConfig, GenerationConfig

        settings = self.settings()
        model_type = settings.get("model_type")
        model_type = _SAME_ARCHITECTURE.get(str(model_type), model_type)
        if not isinstance(model_type, str) or model_type not in CONFIG_MAPPING:
            raise ValueError(
                f"{self.name} has the model_type {model_type!r}, which "
                "transformers does not know; upgrade it, since a model's own code is never run"
            )
        with self.texts.for_transformers(CONFIG_FILES) as clean:
            if model_type != settings["model_type"]:
                renamed = json.dumps(settings | {"model_type": model_type})
                (clean / "config.json").write_text(renamed, encoding="utf-8")
            config = AutoConfig.from_pretrained(clean, trust_remote_code=False)
            has_own = self.texts.contents.get("generation_config.json", b"").strip()
            return config, GenerationConfig.from_pretrained(clean) if has_own else None

    def settings(self) -> dict[str, Any]:
        return self.texts.json("config.json")

    def vocabulary(self) -> FolderVocabulary | None:
        return FolderVocabulary(self.texts) if self.texts.matching(VOCABULARY_FILES) else None
