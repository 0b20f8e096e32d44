"""load: a transformers model, quantized tensor by tensor as it is read."""

import os
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..arguments import FLOAT_DTYPES, check_dtype
from ..models.packing import Packer
from ..models.recipe import Recipe, RecipeLike, to_recipe
from .folder import Folder
from .naming import converted
from .shards import listed, open_tensors

# Called with the number of weights loaded so far, and their total.
Progress = Callable[[int, int], None]


def load(
    name_or_path: str | os.PathLike[str],
    recipe: RecipeLike | None = None,
    device: torch.device | str = "cpu",
    dtype: torch.dtype | None = None,
    *,
    activation_format: str | None = None,
) -> Any:
    """A transformers causal language model whose weights stay packed.

    Only one tensor of the original is in memory at a time.

    Args:
        name_or_path: A Hugging Face Hub name, or a folder with safetensors files.
        recipe: A Recipe, a TOML file of one, or a name such as "mxfp4_moe". None packs nothing.
        device: Where the model goes.
        dtype: For activations and unpacked weights; None takes the checkpoint's.
        activation_format: Replaces the recipe's own.
    """
    checked = check_options(recipe, activation_format, device, dtype)
    return load_folder(Folder(name_or_path), checked, device, dtype, lambda done, total: None)


def check_options(
    recipe: RecipeLike | None,
    activation_format: str | None,
    device: torch.device | str,
    dtype: torch.dtype | None,
) -> Recipe | None:
    """Finds a caller's mistakes before anything is downloaded."""
    if dtype is not None:
        check_dtype("dtype", dtype, FLOAT_DTYPES)
    try:
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError, ImportError):  # which one depends on PyTorch's build
        raise ValueError(
            f"device is {device!r}, which this PyTorch cannot reach; try 'cpu'"
        ) from None
    if recipe is None and activation_format is not None:
        raise ValueError("activation_format applies to packed weights; give a recipe as well")
    return None if recipe is None else to_recipe(recipe, activation_format)


def load_folder(
    folder: Folder,
    recipe: Recipe | None,
    device: torch.device | str,
    dtype: torch.dtype | None,
    progress: Progress,
) -> Any:
    model = _build_skeleton(folder, device, dtype)
    packer = None if recipe is None else Packer(model, recipe)
    planned = {name: entry for entry in (packer.plan if packer else []) for name in entry[0].names}

    slots = model.state_dict(keep_vars=True)
    aliases: dict[int, list[str]] = {}  # tied parameters have several names
    for name, slot in slots.items():
        aliases.setdefault(id(slot), []).append(name)
    missing = {names[0] for names in aliases.values()}
    done, total = 0, sum(slots[name].numel() for name in missing)
    wide_dtypes = model._get_dtype_plan(model.config.dtype)

    with open_tensors(folder) as readers:
        for name, values in converted(model, readers, aliases.values(), folder.name):
            slot = slots[name]
            if values.shape != slot.shape:
                raise ValueError(
                    f"{name} has shape {list(values.shape)} in {folder.name}, "
                    f"but its config.json implies {list(slot.shape)}"
                )
            if slot.is_floating_point() and values.dtype not in (*FLOAT_DTYPES, torch.float64):
                raise ValueError(f"{name} is {values.dtype} in {folder.name}, not plain floats")
            if packer and name in planned:
                packer.pack(*planned[name], values.to(device))
            else:
                wide = (
                    d for glob, d in wide_dtypes.items() if re.search(glob.replace("*", ".*"), name)
                )
                _assign(model, aliases[id(slot)], slot, values.to(device, next(wide, slot.dtype)))
            missing.discard(aliases[id(slot)][0])
            done += slot.numel()
            progress(done, total)
    if missing:
        raise ValueError(f"{folder.name} lacks {listed(missing)}; download the model again")
    if packer:
        packer.install()
    return model.eval()


def _build_skeleton(folder: Folder, device: torch.device | str, dtype: torch.dtype | None) -> Any:
    """The model with its parameters on the meta device, and its computed buffers real."""
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM

    config, generation_config = folder.configs()
    if getattr(config, "quantization_config", None):
        raise ValueError(f"{folder.name} is quantized already; load its unquantized original")
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise ValueError(f"{folder.name} is a {config.model_type}, not a causal language model")
    try:
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(
                config, dtype=dtype or config.dtype or torch.float32
            )
    except Exception as error:  # a model's constructor can trip over a setting in any way
        raise ValueError(
            f"transformers cannot build {folder.name} from its config.json: {error!r}"
        ) from error
    if generation_config is not None:
        model.generation_config = generation_config

    for name, buffer in list(model.named_non_persistent_buffers()):
        _assign(model, [name], buffer, torch.zeros_like(buffer, device=device))
    model.initialize_weights()  # fills those buffers in, and costs nothing on meta parameters
    return model


def _assign(model: nn.Module, names: list[str], slot: Tensor, values: Tensor) -> None:
    if isinstance(slot, nn.Parameter):
        values = nn.Parameter(values, slot.requires_grad)
    for name in names:
        module, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(module), attribute, values)
