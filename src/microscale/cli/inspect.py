"""`microscale inspect`."""

import json
import re
from typing import TYPE_CHECKING, Any

from ..display import aligned, printable, size_text
from . import options

if TYPE_CHECKING:
    from ..checkpoints import Inspection


def inspect(
    path: options.Model,
    as_json: options.Json = False,
    mxfp6_proposal: options.Proposal = False,
    revision: options.Revision = None,
    token: options.Token = None,
    cache_dir: options.CacheDir = None,
) -> None:
    """Show a model's tensors, formats and bits per weight, and which engines read it."""
    from ..checkpoints import HubOptions
    from ..checkpoints import inspect as inspect_checkpoint
    from .progress import quiet_libraries

    quiet_libraries()
    facts = _facts(inspect_checkpoint(path, mxfp6_proposal, HubOptions(revision, token, cache_dir)))
    print(json.dumps(facts, indent=2) if as_json else _text(path, facts))


def _totals(tensors: list[dict[str, Any]]) -> dict[str, Any]:
    weights, nbytes = (sum(tensor[key] for tensor in tensors) for key in ("weights", "bytes"))
    return {"weights": weights, "bytes": nbytes, "bits_per_weight": 8 * nbytes / max(weights, 1)}


def _facts(found: "Inspection") -> dict[str, Any]:
    tensors: list[dict[str, Any]] = [
        {"name": name, "format": stored.format, "shape": list(stored.shape)}
        | ({"type": found.types[name]} if name in found.types else {})
        | _totals([{"weights": stored.count, "bytes": stored.nbytes}])
        for name, stored in found.tensors.items()
    ]
    formats = sorted({tensor["format"] for tensor in tensors})
    return {
        "container": found.container,
        "architecture": found.architecture,
        **found.record.origin,
        "activation_format": found.record.activation_format,
        **_totals(tensors),
        "formats": {f: _totals([t for t in tensors if t["format"] == f]) for f in formats},
        "engines": {name: {"reads": v.reads, "note": v.note} for name, v in found.engines.items()},
        "tensors": tensors,
    }


def _text(path: str, facts: dict[str, Any]) -> str:
    groups: dict[tuple[str, str, str], list[dict[str, Any]]] = {}
    for tensor in facts["tensors"]:
        stored_as = tensor.get("type", tensor["format"])
        is_own = stored_as.lower() == tensor["format"].lower() or "float" in tensor["format"]
        format = tensor["format"] + ("" if is_own else f" as {stored_as}")
        pattern = re.sub(r"\.\d+\.", ".*.", tensor["name"])
        groups.setdefault((pattern, format, str(tensor["shape"])), []).append(tensor)
    rows = [["tensor", "format", "shape", "count", "size", "bits"]]
    for key, members in [*sorted(groups.items()), (("all", "", ""), facts["tensors"])]:
        total = _totals(members)
        sizes = [size_text(total["bytes"]), f"{total['bits_per_weight']:.2f}"]
        rows.append([*key, str(len(members)), *sizes])

    answers = {True: "yes", False: "no", None: "unknown"}
    engines = [[name, answers[v["reads"]], v["note"]] for name, v in facts["engines"].items()]
    title = f"{path}: {facts['architecture']}; {facts['container']}; {facts['weights']:,} weights"
    tables = [aligned(rows, left=3), aligned([["engine", "reads it", ""], *engines], left=3)]
    return "\n\n".join([printable(title), *tables])
