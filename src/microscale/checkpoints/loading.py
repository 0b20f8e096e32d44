"""Opens a folder or a GGUF file, and loads it into a transformers model one tensor at a time."""

import dataclasses
import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..arguments import FLOAT_DTYPES, check_dtype
from ..formats import get_activation_format
from ..models import token_tables
from ..models.host_experts import keep_on_host
from ..models.layers import owner_of
from ..models.packing import Packer
from ..models.plan import make_plan
from ..models.recipe import Recipe, RecipeLike, to_recipe
from ..models.special_tokens import cache_special_tokens
from ..models.text.prompts import LOADED_WITH
from ..transformers_private import forget_initialization
from .carried import Carried
from .checkpoint import AnyTensor, Checkpoint, Progress, Vocabulary, no_progress
from .folders.files import Folder
from .folders.reading import open_folder
from .folders.texts import FolderVocabulary
from .gguf import remote
from .gguf.header import part_names
from .gguf.reading import open_gguf
from .gguf.tokenizer import GgufVocabulary
from .gguf.writing import check_tokenizer, check_writable
from .hub import HubOptions, OnlyGgufError, Repository
from .output import is_gguf
from .placement import layers_to_offload, offloads_experts
from .skeleton import TRANSFORMERS_LOCK, parameter_dtype, parameters_of
from .transforms import dequantize_parameter


def check_options(
    recipe: RecipeLike | None,
    activation_format: str | None,
    device: torch.device | str,
    dtype: torch.dtype | None,
) -> Recipe | None:
    """Validates the arguments before anything is downloaded, and returns the parsed recipe."""
    if dtype is not None:
        check_dtype("dtype", dtype, FLOAT_DTYPES)
    try:
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError, ImportError):  # Which error depends on the build.
        raise ValueError(
            f"device is {device!r}, which this PyTorch cannot reach; try 'cpu'"
        ) from None
    get_activation_format(activation_format)
    return None if recipe is None else to_recipe(recipe, activation_format)


def means_exact(activation_format: object) -> bool:
    return isinstance(activation_format, str) and activation_format.lower() == "none"


def without_activation_format(source: Checkpoint) -> Checkpoint:
    """Drops the saved activation format, for activation_format="none"."""
    record = dataclasses.replace(source.record, activation_format=None)
    return dataclasses.replace(source, record=record)


def open_checkpoint(
    name_or_path: str | os.PathLike[str],
    dtype: torch.dtype | None = None,
    mxfp6_proposal: bool = False,
    hub: HubOptions | None = None,
    recipe: Recipe | None = None,
    to_gguf: bool = False,
) -> Checkpoint:
    """Opens a model. `recipe` and `to_gguf` are only checked, to fail before a download starts."""

    def check_use(skeleton: Any) -> None:
        if to_gguf:
            check_writable(skeleton, os.fspath(name_or_path))
        if recipe is not None:
            with warnings.catch_warnings(action="ignore"):  # Quantizing repeats these warnings.
                make_plan(skeleton, recipe)

    found = locate(name_or_path, hub, mxfp6_proposal, check_use)
    if isinstance(found, GgufFile):
        return open_gguf(found.path, dtype, mxfp6_proposal, found.name)

    def check_folder(skeleton: Any) -> None:
        check_use(skeleton)
        if to_gguf:
            check_tokenizer(found.vocabulary(), skeleton, found.name)

    return open_folder(found, dtype, before_download=None if _has_weights(found) else check_folder)


class GgufFile(NamedTuple):
    name: str  # Its path, or its full name on the Hub.
    path: Path


def locate(
    name_or_path: str | os.PathLike[str],
    hub: HubOptions | None,
    mxfp6_proposal: bool = False,
    check: Callable[[Any], None] | None = None,
) -> GgufFile | Folder:
    """Finds a model. A GGUF file on the Hub is downloaded, once `check` accepts its skeleton."""
    name, hub = os.fspath(name_or_path), hub or HubOptions()
    if isinstance(name_or_path, str) and (parts := remote.split_hub_name(name)):
        repository = Repository(parts[0], hub)
        file = parts[1] or remote.find_tagged(repository, str(parts[2]))
    elif is_gguf_file(name):
        hub.check_local(name)
        return GgufFile(str(Path(name).expanduser()), Path(name).expanduser())
    else:
        try:
            return Folder(name_or_path, hub)
        except OnlyGgufError as error:
            files = error.files
        repository, file = Repository(name, hub), remote.choose(name, files)
    path = remote.download(repository, file, mxfp6_proposal, check)
    return GgufFile(f"{repository.name}/{file}", path)


def _has_weights(folder: Folder) -> bool:
    """Whether all the weights are on this machine already, judging by their files' names."""
    first = min(folder.path.glob("model*.safetensors"), default=None)
    return first is not None and all((folder.path / n).is_file() for n in part_names(first.name))


def is_gguf_file(name_or_path: str | os.PathLike[str]) -> bool:
    return is_gguf(name_or_path) and not Path(name_or_path).expanduser().is_dir()


@torch.inference_mode(False)  # Autograd cannot use tensors made in inference mode.
def load_weights(
    source: Checkpoint,
    activation_format: str | None,
    device: torch.device | str,
    progress: Progress = no_progress,
    experts_device: torch.device | str | None = None,
) -> Any:
    """Fills the checkpoint's meta-device model with weights, in place, and returns that model."""
    offloaded = layers_to_offload(source) if offloads_experts(device, experts_device) else []
    on_host = tuple(f"{layer}." for layer in offloaded)
    stays_packed = _find_packed(source)
    if activation_format is not None and not stays_packed:
        raise ValueError("activation_format applies to packed weights; give a recipe as well")
    if stays_packed and source.skeleton.config.dtype == torch.float64:
        raise ValueError(
            f"{source.name} is float64, which packed layers do not compute in; load it with "
            "dtype=torch.float32, or save it as float32"
        )
    model, params = source.skeleton, parameters_of(source.skeleton)
    packer = Packer(model, activation_format or source.record.activation_format)
    compute_buffers(model, device)

    def place(name: str, values: AnyTensor) -> None:
        param, names = params[name]
        dtype = parameter_dtype(model, name, param)
        where = "cpu" if name.startswith(on_host) else device
        if isinstance(values, Tensor):
            assign(model, names, param, values.to(where, dtype, copy=True).contiguous())
        elif name in stays_packed:
            packer.add(source.packable[name], values.to(where))
        else:
            assign(model, names, param, dequantize_parameter(source, name, values, dtype).to(where))

    source.each(progress, place)
    packer.install(source.record.origin)
    for layer in offloaded:
        keep_on_host(model.get_submodule(layer))
    vars(model)[LOADED_WITH] = source.vocabulary, source.carried
    remember_stop_tokens(model, source.vocabulary)
    return model.eval()


def loaded_with(model: nn.Module) -> tuple[Vocabulary | None, Carried | None]:
    """Returns the tokenizer and the carried tensors (MTP layers, say) kept by `load_weights`."""
    return vars(model).get(LOADED_WITH, (None, None))


def _find_packed(source: Checkpoint) -> set[str]:
    """Returns the names of the packed tensors that can stay packed, and warns of the others."""
    packed = {name for name, stored in source.tensors.items() if stored.is_packed}
    usable = packed & source.packable.keys()
    if left := sorted(packed - usable):
        warnings.warn(
            f"{len(left)} quantized tensors, such as {left[0]}, are expanded to floats: "
            "microscale has no packed form of their layers",
            stacklevel=1,
        )
    return usable


def compute_buffers(skeleton: Any, device: torch.device | str) -> None:
    """Computes the buffers that checkpoints do not store, such as RoPE frequencies."""
    for name, buffer in list(skeleton.named_non_persistent_buffers()):
        assign(skeleton, [name], buffer, torch.zeros_like(buffer, device=device))
    forget_initialization(skeleton)
    with TRANSFORMERS_LOCK, torch.inference_mode():  # The buffers may be inference tensors.
        skeleton.initialize_weights()  # Fills the buffers, and is a no-op on meta parameters.


def assign(model: nn.Module, names: list[str], param: Tensor, values: Tensor) -> None:
    if isinstance(param, nn.Parameter):
        values = nn.Parameter(values, param.requires_grad)
    for name in names:
        setattr(*owner_of(model, name), values)


def remember_stop_tokens(model: Any, vocabulary: Vocabulary | None) -> None:
    if isinstance(vocabulary, FolderVocabulary):
        cache_special_tokens(model, folder=vocabulary.texts.folder)
    elif isinstance(vocabulary, GgufVocabulary):
        cache_special_tokens(model, token_tables.from_gguf(vocabulary.metadata))
    else:
        cache_special_tokens(model, token_tables.from_tokenizer(vocabulary and vocabulary.load()))
