"""Where a model came from: its base model, that model's revision, and its licence."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from .output import matching

CARD_FILE = "README.md"
_LICENSES = ("LICENSE", "LICENSE-MODEL", "NOTICE", "USE_POLICY")
# The usual names are spelled out, so that they can be fetched when the Hub gives no listing.
LEGAL_FILES = (
    CARD_FILE,
    *(name + end for name in _LICENSES for end in ("", ".txt", ".md")),
    *("*LICEN[CS]E*", "[Ll]icen[cs]e*", "*NOTICE*", "[Nn]otice*", "COPYING*", "USAGE_POLICY*"),
)
_TEXT_NAME = re.compile(r"[\w-]+(\.\d+)*(\.(txt|md|rst|pdf))?", re.ASCII | re.IGNORECASE)
LICENSE_KEYS = ("license", "license_name", "license_link")  # The Hub's keys, in a model card.
_SNAPSHOT = re.compile(r"models--(?P<name>[^/]+)/snapshots/(?P<commit>[0-9a-f]{40})$")
_FRONT_MATTER = re.compile(r"\s*---[ \t\r]*\n(.*?)\n---[ \t\r]*(\n|$)", re.DOTALL)


@dataclass(frozen=True)
class Provenance:
    name: str = ""  # A name on the Hub, or the last part of a path: whole paths stay private.
    revision: str | None = None
    license: dict[str, str] = field(default_factory=dict)  # By LICENSE_KEYS.
    files: dict[str, bytes] = field(default_factory=dict)  # The texts of the licence, by file name.

    @property
    def is_on_hub(self) -> bool:
        return "/" in self.name or self.revision is not None


def of_folder(folder: Path) -> Provenance:
    """Reads a folder's provenance. One that microscale saved passes on its own base model."""
    readable = (path for path in matching(folder, LEGAL_FILES) if os.access(path, os.R_OK))
    files = {path.name: path.read_bytes() for path in readable if _TEXT_NAME.fullmatch(path.name)}
    card = _front_matter(files.pop(CARD_FILE, b""))
    if isinstance(card.get("license"), list):  # The Hub allows a list, but GGUF does not.
        names = [name for name in card["license"] if isinstance(name, str)]
        if len(names) > 1:
            card |= {"license": "other", "license_name": "-and-".join(names)}
        elif names:
            card["license"] = names[0]
    license = {key: card[key] for key in LICENSE_KEYS if isinstance(card.get(key), str)}
    name, revision = _of_path(folder)
    if isinstance(own := card.get("microscale"), dict) and revision is None:
        name, revision = str(own.get("base_model") or ""), own.get("revision")
    return Provenance(name, None if revision is None else str(revision), license, files)


def _of_path(folder: Path) -> tuple[str, str | None]:
    """Returns the name and commit of a snapshot in the Hub's cache, or else the folder's name."""
    if match := _SNAPSHOT.search(folder.absolute().as_posix()):
        return match["name"].replace("--", "/"), match["commit"]
    return folder.resolve().name, None


def _front_matter(card: bytes) -> dict[str, Any]:
    """Returns the model card's metadata. A damaged card must not stop a model from loading."""
    try:
        match = _FRONT_MATTER.match(card.decode("utf-8-sig", "replace"))
        found = match and yaml.safe_load(match[1])
    except (ValueError, yaml.YAMLError, RecursionError):
        return {}
    return found if isinstance(found, dict) else {}
