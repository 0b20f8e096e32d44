"""Saves a model or a Checkpoint as a folder or a GGUF file, and estimates the output's size."""

import functools
import os
import tempfile
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
from torch import Tensor, nn

from ..formats import FORMATS
from ..models.distributed import DistributedExperts
from ..models.layers import from_moe_order, owner_of
from ..models.modules import PackedExperts, PackedLinear, PackedWeight
from ..models.packing import embedding_weight, origin_of
from ..models.towers import whole_config
from ..tensor import QuantizedTensor, unprepared
from ..transformers_private import commit_hash, forced_dtype
from .carried import Carried
from .checkpoint import (
    AnyTensor,
    Checkpoint,
    LazyTensor,
    Progress,
    Record,
    Vocabulary,
    format_name,
    no_progress,
)
from .folders.files import Folder
from .folders.naming import KeyMap
from .folders.texts import PROCESSOR_FILES
from .folders.writing import write_folder
from .gguf import blocks
from .gguf.reading import vocabulary_of_gguf
from .gguf.writing import extra_bytes, text_only, write_gguf
from .hub import HubOptions
from .loading import is_gguf_file, loaded_with
from .provenance import Provenance, of_folder
from .raw_files import unmapped_reads
from .skeleton import match_state_dict, parameters_of, skeleton_like
from .target import Target, check_target, refuse_lossy_overwrite
from .values import can_repack

# Upper bounds on the header and index bytes per stored tensor, and on the config files and card.
_KEY_BYTES, _CONFIG_BYTES = 300, 6144


def save(
    model: nn.Module,
    folder: str | os.PathLike[str],
    *,
    tokenizer: Any = None,
    force: bool = False,
    packed: bool = False,
    target: str = "vllm",
) -> None:
    """Saves a model without changing any value. The output appears complete or not at all.

    Args:
        model: A transformers causal language model, packed or not.
        folder: The output: a Hugging Face folder, or a GGUF file if the name ends in ".gguf".
        tokenizer: A transformers tokenizer. None saves the one that the model was loaded with.
        force: Replaces a model that is there already.
        packed: GGUF only: true MXFP6 and MXFP8 blocks, which stock llama.cpp cannot read.
        target: Folders only: "vllm" or "sglang", which want different keys for MXFP4 experts.
    """
    output = check_target(folder, force, packed, target)
    write(checkpoint_of(model, tokenizer), output, no_progress)


@unmapped_reads()
def write(source: Checkpoint, target: Target, progress: Progress) -> str:
    """Writes the checkpoint, and returns a one-line summary of the output."""
    carried = source.carried
    if carried.lost:
        refuse_lossy_overwrite(target, source, f"{carried.lost} would be lost")
        warnings.warn(
            f"{carried.lost} are not saved, since the model or its files have changed or moved "
            f"since {source.name} was loaded",
            stacklevel=4,
        )
    if not target.is_gguf:
        return write_folder(source, target, progress)
    if carried.tensors:
        warnings.warn(
            f"GGUF has no place for {carried.describe()}; a folder would keep them", stacklevel=4
        )
    return write_gguf(source, target, progress)


def checkpoint_of(model: Any, tokenizer: Any = None) -> Checkpoint:
    from transformers import PreTrainedModel

    if not isinstance(model, PreTrainedModel):
        raise TypeError(
            f"model is a {type(model).__name__}, but must be a transformers causal language "
            "model; adapters are saved by their own save_pretrained"
        )
    if any(isinstance(module, DistributedExperts) for module in model.modules()):
        raise ValueError("this rank holds only some of the experts; use the model's checkpoint")
    source = model.config.name_or_path or ""
    label = source or "the model"
    skeleton = skeleton_like(model, label, _dtype_of(model))
    held = {name for name, _ in model.named_parameters(remove_duplicate=False)}
    held |= {name for name, module in model.named_modules() if isinstance(module, PackedWeight)}
    if extra := sorted(held - skeleton.state_dict().keys()):
        raise ValueError(
            f"the model holds {extra[0]}, which a {type(skeleton).__name__} has no place for; "
            "merge or remove adapters first"
        )

    tensors: dict[str, LazyTensor] = {}
    for _, names in parameters_of(skeleton).values():
        holders = {id(getattr(*owner_of(model, name))): name for name in reversed(names)}
        tensors |= {name: _stored(model, skeleton, name) for name in holders.values()}
    layers = [m for m in model.modules() if isinstance(m, PackedLinear | PackedExperts)]
    record = Record(origin_of(model), layers[0].activation_format if layers else None)
    vocabulary, carried = loaded_with(model)
    if tokenizer is not None:
        vocabulary = _GivenTokenizer(tokenizer)
        carried = carried or Carried(provenance=_provenance_at_hand(model.config))
    elif vocabulary is None:
        vocabulary, found = _find_beside(whole_config(model))
        carried = carried or found
    tensors = match_state_dict(skeleton, tensors, label)
    carried = _still_valid(carried, skeleton)
    return Checkpoint(label, skeleton, tensors, record, vocabulary, carried)


def _dtype_of(model: Any) -> torch.dtype:
    """Returns the embeddings' dtype, unless the model keeps them wider than its other weights."""
    dtype, embeddings = embedding_weight(model).dtype, model.get_input_embeddings()
    name = next(name for name, module in model.named_modules() if module is embeddings)
    return model.config.dtype if forced_dtype(model, f"{name}.weight") == dtype else dtype


def _still_valid(carried: Carried | None, skeleton: Any) -> Carried:
    """Drops the copied-only tensors if their files changed, or the model now uses their keys."""
    if carried is None or not carried.tensors:
        return carried or Carried()
    naming = KeyMap(skeleton)
    is_stale = any(file.was_written() for file in carried.files)
    is_stale = is_stale or any(map(naming.locate, carried.tensors))
    return carried.without_tensors() if is_stale else carried


def _stored(model: nn.Module, skeleton: nn.Module, name: str) -> LazyTensor:
    module, attribute = owner_of(model, name)
    held = getattr(module, attribute)
    values = held.tensor if isinstance(held, PackedWeight) else held.detach()
    if values.device.type == "meta":
        raise ValueError(f"{name} is on the meta device, so it has no values to save")
    if isinstance(module, PackedExperts) and isinstance(values, Tensor):
        values = from_moe_order(values, *owner_of(skeleton, name))
    read = functools.partial(_on_cpu, values)
    return LazyTensor(tuple(values.shape), format_name(values), values.nbytes, read)


def _on_cpu(values: AnyTensor) -> AnyTensor:
    return (values if isinstance(values, Tensor) else unprepared(values)).to("cpu")


@dataclass(frozen=True)
class _GivenTokenizer:
    tokenizer: Any

    def load(self) -> Any:
        return self.tokenizer

    def save(self, folder: Path) -> None:
        self.tokenizer.save_pretrained(folder)


def _provenance_at_hand(config: Any) -> Provenance:
    """Reads the provenance from the model's folder or the Hub's cache, without any request."""
    source, commit = config.name_or_path, commit_hash(config)
    if source and (path := Path(source).expanduser()).exists():
        return of_folder(path) if path.is_dir() else Provenance(path.name)
    try:
        cached = huggingface_hub.try_to_load_from_cache(source, "config.json", revision=commit)
    except ValueError:  # This is no name on the Hub.
        return Provenance(Path(source or "").name)
    return of_folder(Path(cached).parent) if isinstance(cached, str) else Provenance(source, commit)


def _find_beside(config: Any) -> tuple[Vocabulary | None, Carried | None]:
    """Finds the tokenizer and image processor files in the folder that a model was loaded from."""
    source = config.name_or_path
    if not source:
        return None, None
    try:
        if is_gguf_file(source):
            return vocabulary_of_gguf(Path(source).expanduser()), None
        commit = None if Path(source).exists() else commit_hash(config)
        folder = Folder(source, HubOptions(commit))
    except FileNotFoundError:
        warnings.warn(f"no tokenizer is saved, since {source} is gone; pass one", stacklevel=4)
        return None, None
    if folder.is_remote and not commit and len(list(folder.path.parent.iterdir())) > 1:
        warnings.warn(
            f"the tokenizer is that of {source}'s main branch; for another revision, pass one",
            stacklevel=4,
        )
    if folder.settings().get("model_type") != config.model_type:
        warnings.warn(
            f"only the text model of {source} is saved; microscale.load would keep the rest",
            stacklevel=4,
        )
    return folder.vocabulary(), Carried(texts=folder.texts, provenance=of_folder(folder.path))


@dataclass(frozen=True)
class SizeEstimator:
    """Estimates a saved checkpoint's size in bytes, erring on the large side."""

    is_gguf: bool
    packed: bool

    def exact(self, q: QuantizedTensor) -> int:
        """Returns the stored size of an MX weight. Its GGUF type can depend on its values."""
        if not self.is_gguf:
            return q.nbytes
        encoded = blocks.encode(q.to("cpu"), self.packed)
        return encoded[1].nbytes if encoded else 2 * q.shape.numel()

    def expected(self, source: Checkpoint, name: str) -> int:
        stored, weight = source.tensors[name], source.packable.get(name)
        if not stored.is_packed:
            is_wide = stored.expanded_from or (self.is_gguf and weight is None)
            return 4 * stored.count if is_wide else stored.nbytes
        format = FORMATS[stored.format]
        is_table = weight is not None and weight.kind == "embeddings"
        as_floats = (2 if can_repack(format) else 4) * stored.count
        if self.is_gguf:
            kind = blocks.type_for(format.name, stored.shape[-1], self.packed)
            is_unscaled = is_table and format.has_global_scale
            return as_floats if kind is None or is_unscaled else kind.nbytes(stored.shape)
        if is_table and can_repack(format):
            return as_floats
        wider_scales = stored.count // format.block * (format.name == "mxint8")
        return format.nbytes(stored.shape) + wider_scales

    def total(self, source: Checkpoint) -> int:
        """Returns the size of the entire output, with its headers and tokenizer."""
        source = text_only(source) if self.is_gguf else source
        total = _CONFIG_BYTES + sum(self.expected(source, name) for name in source.tensors)
        total += extra_bytes(source, self.packed) if self.is_gguf else 0
        for stored in source.tensors.values():
            matrices = stored.shape[0] if len(stored.shape) == 3 and not self.is_gguf else 1
            total += 3 * _KEY_BYTES * matrices
        if not self.is_gguf:
            total += sum(s.nbytes + 2 * _KEY_BYTES for s in source.carried.tensors.values())
            total += sum(map(len, source.carried.provenance.files.values()))
            if texts := source.carried.texts:
                total += sum(len(texts.contents[name]) for name in texts.matching(PROCESSOR_FILES))
        if source.vocabulary is not None:
            with tempfile.TemporaryDirectory() as name:
                source.vocabulary.save(Path(name))
                total += sum(file.stat().st_size for file in Path(name).rglob("*"))
        return total
