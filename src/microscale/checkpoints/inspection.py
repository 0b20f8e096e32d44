"""Lists what a checkpoint holds, without loading the model."""

import os
import warnings
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from . import engines
from .checkpoint import Checkpoint, LazyTensor, Record
from .engines import Verdict
from .folders.files import Folder
from .folders.layouts import Parts
from .folders.naming import EXPERT_KEY
from .folders.quant_methods import read_layout
from .folders.reading import open_folder
from .folders.schemes import FP8_BLOCK
from .folders.shards import Shards, open_shards
from .gguf.header import read_header
from .gguf.reading import open_gguf, read_record, stored_tensors
from .hub import HubOptions
from .loading import GgufFile, locate


@dataclass(frozen=True)
class Inspection:
    container: str
    architecture: Any
    record: Record
    tensors: dict[str, LazyTensor]  # By their names in the file or folder.
    types: dict[str, str]  # Each tensor's GGUF type, or its scheme if a folder's is coarser.
    engines: dict[str, Verdict]


def inspect(
    name_or_path: str | os.PathLike[str], mxfp6_proposal: bool, hub: HubOptions | None = None
) -> Inspection:
    """Describes a checkpoint. If microscale cannot load it, the result gives the reason."""
    found = locate(name_or_path, hub, mxfp6_proposal)
    if isinstance(found, GgufFile):
        return _inspect_gguf(found.path, mxfp6_proposal)
    return _inspect_folder(found)


def _as_stored(tensors: dict[str, LazyTensor]) -> dict[str, LazyTensor]:
    """Gives the tensors that load as floats the names of their quantized types."""
    return {key: replace(t, format=t.expanded_from or t.format) for key, t in tensors.items()}


def _inspect_gguf(path: Path, mxfp6_proposal: bool) -> Inspection:
    header = read_header(path, mxfp6_proposal)
    record, extras = read_record(header, str(path))
    tensors = _as_stored(stored_tensors(header, record, extras, str(path)))
    try:
        open_gguf(path, None, mxfp6_proposal)
        ours = Verdict(True)
    except ValueError as error:
        ours = Verdict(False, f"refuses it: {error}")
    architecture = header.metadata.get("general.architecture")
    kinds = [info.kind for info in header.tensors.values()]
    theirs = engines.llama_cpp(architecture, header.tensors, kinds)
    verdicts = {"microscale": ours, "llama.cpp": theirs}
    types = {key: header.tensors[key].kind.name for key in tensors}
    return Inspection("GGUF", architecture, record, tensors, types, verdicts)


def _inspect_folder(folder: Folder) -> Inspection:
    shards = open_shards(folder)
    tensors, record, container = shards.tensors, Record(), "folder"
    types: dict[str, str] = {}
    try:
        with warnings.catch_warnings(action="ignore"):  # `open_folder` repeats these warnings.
            contents = read_layout(folder, shards)
        tensors, record, types = _as_stored(contents.tensors), contents.record, contents.types
        container = f"folder, {contents.method or 'unquantized'}"
        source, guarded = open_folder(folder, None), engines.guarded_engines(folder.settings())
        others = _other_engines(contents, source, shards, guarded)
        verdicts = {"microscale": Verdict(True)} | others
    except ValueError as error:
        verdicts = {"microscale": Verdict(False, f"refuses it: {error}")}
    verdicts["llama.cpp"] = Verdict(False, "needs GGUF, which `microscale convert` writes")
    model_type = folder.settings().get("model_type")
    return Inspection(container, model_type, record, tensors, types, verdicts)


def _other_engines(
    contents: Parts, source: Checkpoint, shards: Shards, guarded: set[str]
) -> dict[str, Verdict]:
    method = contents.method
    has_fp8_blocks = any(t == FP8_BLOCK for key, t in contents.types.items() if ".experts." in key)
    plain = {stored.format for key, stored in shards.tensors.items() if EXPERT_KEY.fullmatch(key)}
    verdicts = engines.folder_verdicts(method, source, "uint8" in plain, has_fp8_blocks)
    if method == "compressed-tensors" and "int8" in plain:
        verdicts["transformers"] = Verdict(False, "cannot decode int-quantized experts")
    scales = {
        key.removesuffix("_global_scale"): stored.read().item()
        for key, stored in shards.tensors.items()
        if method == "compressed-tensors" and key.endswith(".weight_global_scale")
    }
    if key := engines.unshared_scale(scales, scales):
        note = f"fuses {key} with a matrix of another NVFP4 global scale, and misreads them"
        verdicts["vLLM"] = verdicts["SGLang"] = Verdict(False, note, is_risky=True)
    for engine in guarded:
        note = verdicts[engine].note if verdicts[engine].reads is False else "may misread it"
        verdicts[engine] = Verdict(False, f"{note}; config.json makes it raise an error")
    return verdicts | {"vLLM with our plug-in": engines.vllm_plug_in(source)}
