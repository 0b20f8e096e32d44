"""save: a model in memory, or any checkpoint, into a folder or a GGUF file."""

import functools
import os
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from ..models.distributed import DistributedExperts
from ..models.layers import from_moe_order, owner_of
from ..models.modules import PackedExperts, PackedLinear, PackedWeight
from ..models.packing import embedding_weight, origin_of
from ..tensor import unprepared
from ..transformers_private import commit_hash
from .carried import Carried
from .checkpoint import AnyTensor, Checkpoint, LazyTensor, Vocabulary, format_name
from .folders.files import Folder
from .folders.hub import HubOptions
from .folders.naming import KeyMap
from .folders.writing import write_folder
from .gguf.reading import vocabulary_of_gguf
from .gguf.writing import write_gguf
from .loading import is_gguf_file, loaded_with
from .progress import Progress, no_progress
from .raw_files import unmapped_reads
from .record import Record
from .skeleton import build_skeleton, fitted, parameters_of
from .target import Target, check_target, keep_source


def save(
    model: nn.Module,
    folder: str | os.PathLike[str],
    *,
    tokenizer: Any = None,
    force: bool = False,
    packed: bool = False,
    target: str = "vllm",
) -> None:
    """Writes a model with every value as it is. The output appears whole or not at all.

    Args:
        model: A transformers causal language model, packed or not.
        folder: Gets a Hugging Face folder, or a GGUF file if the name ends in ".gguf".
        tokenizer: A transformers tokenizer; None takes the one that the model was loaded beside.
        force: Replaces a model that is there already.
        packed: GGUF only: true MXFP6 and MXFP8 blocks, which stock llama.cpp cannot read.
        target: Folders only: "vllm" or "sglang", which want different keys for MXFP4 experts.
    """
    output = check_target(folder, force, packed, target)
    write(checkpoint_of(model, tokenizer), output, no_progress)


@unmapped_reads()
def write(source: Checkpoint, target: Target, progress: Progress) -> str:
    """Returns a line that says what was written."""
    carried = source.carried
    if carried.lost:
        keep_source(target, source, f"{carried.lost} would be lost")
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
    generation = getattr(model, "generation_config", None)
    skeleton = build_skeleton(model.config, generation, label, embedding_weight(model).dtype)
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
    products = [m for m in model.modules() if isinstance(m, PackedLinear | PackedExperts)]
    record = Record(origin_of(model), products[0].activation_format if products else None)
    vocabulary, carried = loaded_with(model)
    if tokenizer is not None:
        vocabulary = _GivenTokenizer(tokenizer)
    elif vocabulary is None:
        vocabulary, found = _find_beside(model.config)
        carried = carried or found
    tensors = fitted(skeleton, tensors, label)
    return Checkpoint(
        label, skeleton, tensors, record, vocabulary, _still_fitting(carried, skeleton)
    )


def _still_fitting(carried: Carried | None, skeleton: Any) -> Carried:
    """Without its tensors, if their files were overwritten or the model has grown into them."""
    if carried is None or not carried.tensors:
        return carried or Carried()
    naming = KeyMap(skeleton)
    is_stale = any(file.was_written() for file in carried.files)
    is_stale = is_stale or any(map(naming.place, carried.tensors))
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


def _find_beside(config: Any) -> tuple[Vocabulary | None, Carried | None]:
    """The tokenizer and image processor of a model that transformers loaded."""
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
    return folder.vocabulary(), Carried(texts=folder.texts)
