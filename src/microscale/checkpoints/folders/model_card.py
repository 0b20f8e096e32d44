"""Writes a saved folder's README.md, the model card that the Hub shows, and copies its licence."""

import hashlib
import re
import warnings
from collections import Counter
from pathlib import Path

import yaml

from ...display import printable
from ..checkpoint import Checkpoint
from ..engines import Verdict
from ..provenance import CARD_FILE

# The last line lists the files that were written with the card, and a checksum of them all.
_STAMP = re.compile(rb"<!-- microscale wrote (?P<names>[\w. -]+): (?P<checksum>\w{16}) -->\n\Z")


def unedited_files(folder: Path) -> list[str]:
    """Returns the card and licence that microscale wrote here, unless someone has changed them."""
    try:
        card = (folder / CARD_FILE).read_bytes()
        if not (stamp := _STAMP.search(card)):
            return []
        names = stamp["names"].decode().split()
        contents = [card[: stamp.start()], *((folder / name).read_bytes() for name in names[1:])]
    except OSError:
        return []
    return names if _checksum(contents) == stamp["checksum"].decode() else []


def _checksum(contents: list[bytes]) -> str:
    return hashlib.sha256(b"".join(contents)).hexdigest()[:16]


def write_card(source: Checkpoint, verdicts: dict[str, Verdict], draft: Path, output: Path) -> bool:
    """Writes into `draft`. Returns False, with only the licence written, if a user has a card."""
    replaceable = unedited_files(output)

    def is_free(name: str) -> bool:
        return name in replaceable or not (output / name).exists()

    files = {}
    for name, text in source.carried.provenance.files.items():
        if is_free(name):
            files[name] = text
        elif not (output / name).is_file() or (output / name).read_bytes() != text:
            warnings.warn(f"{output / name} is kept, but is not {source.name}'s", stacklevel=1)
    if is_free(CARD_FILE):
        card = _card(source, verdicts).encode()
        stamp = f"{' '.join([CARD_FILE, *files])}: {_checksum([card, *files.values()])}"
        files[CARD_FILE] = card + f"<!-- microscale wrote {stamp} -->\n".encode()
    for name, text in files.items():
        (draft / name).write_bytes(text)
    return CARD_FILE in files


def _card(source: Checkpoint, verdicts: dict[str, Verdict]) -> str:
    base, origin = source.carried.provenance, source.record.origin
    formats = Counter[tuple[str, str]]()
    for name, weight in source.packable.items():
        if (stored := source.tensors[name]).is_packed:
            formats["towers" if weight.in_tower else weight.kind, stored.format] += stored.count

    metadata = {"library_name": "transformers", **base.license}
    if base.is_on_hub:  # The Hub refuses an upload whose base_model it does not know.
        metadata["base_model"] = base.name
        metadata |= {"base_model_relation": "quantized"} if formats else {}
    tags = ["microscale", *sorted({format for _, format in formats})]
    own = {"base_model": base.name or None, "revision": base.revision}
    header = yaml.safe_dump(metadata | {"tags": tags, "microscale": own}, sort_keys=False)

    name = printable(base.name)
    facts = {
        "Base model": f"[{name}](https://huggingface.co/{name})" if base.is_on_hub else name,
        "Revision": base.revision,
        "Licence": base.license.get("license_name") or base.license.get("license"),
        "Licence files": ", ".join(f"[{file}]({file})" for file in base.files),
        "Method": origin.get("method"),
        "Calibration tokens": origin.get("calibration_tokens"),
        "Requantized from": " ".join(map(str, origin.get("requantized_from") or ())),
        "Activations": source.record.activation_format,
    }
    lines = [f"---\n{header}---\n", f"# {name.rpartition('/')[2] or 'A model'}\n"]
    lines += [f"{'Quantized' if formats else 'Saved'} with microscale.\n"]
    lines += [f"- {label}: {printable(str(value))}" for label, value in facts.items() if value]
    if not base.license and not base.files:
        lines += ["- Licence: none was found beside the base model. Its terms still apply."]
    if formats:
        lines += ["\n| Layers | Format | Weights |\n|---|---|---|"]
        lines += [f"| {kind} | {format} | {n:,} |" for (kind, format), n in sorted(formats.items())]
        lines += ["\nLoad it with `microscale.load`, which keeps the weights packed.\n"]
        lines += [f"- {engine} {v.note}." for engine, v in verdicts.items() if v.reads is False]
    return "\n".join(lines).rstrip() + "\n\n"
