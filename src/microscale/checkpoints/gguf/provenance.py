"""A model's base model and licence, under llama.cpp's standard keys."""

from pathlib import Path
from typing import Any

from ..provenance import Provenance, of_folder

_LICENSE = {
    "license": "general.license",
    "license_name": "general.license.name",
    "license_link": "general.license.link",
}
_BASE, _HUB = "general.base_model", "https://huggingface.co/"


def to_metadata(provenance: Provenance) -> dict[str, Any]:
    metadata: dict[str, Any] = {_LICENSE[key]: text for key, text in provenance.license.items()}
    metadata |= {
        f"{_BASE}.count": int(bool(provenance.name)),
        f"{_BASE}.0.name": provenance.name,
        f"{_BASE}.0.repo_url": provenance.is_on_hub and _HUB + provenance.name,
        f"{_BASE}.0.version": provenance.revision,
    }
    return {key: value for key, value in metadata.items() if value}


def of_file(path: Path, metadata: dict[str, Any], is_ours: bool) -> Provenance:
    """A file that microscale saved passes on its own base model. Any other is itself the base."""
    texts = {key: value for key, value in metadata.items() if isinstance(value, str)}
    license = {own: texts[key] for own, key in _LICENSE.items() if key in texts}
    for folder in path.absolute().parents:
        if folder.parent.name == "snapshots" and (found := of_folder(folder)).revision:
            return Provenance(found.name, found.revision, license or found.license, found.files)
    if is_ours and f"{_BASE}.0.name" in texts:
        return Provenance(texts[f"{_BASE}.0.name"], texts.get(f"{_BASE}.0.version"), license)
    return Provenance(path.name, None, license)
