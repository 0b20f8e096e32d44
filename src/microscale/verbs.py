"""`load` and `quantize_model`, the two ways to get a model with packed (quantized) weights."""

import contextlib
import dataclasses
import os
from typing import Any, TypeVar

import torch
from torch import nn

from .accuracy.advice import advise
from .accuracy.methods import calibrates, check_method, planned, quantize_by_method
from .accuracy.text import Text
from .checkpoints import (
    Checkpoint,
    HubOptions,
    check_options,
    checkpoint_of,
    layers_to_offload,
    load_expert_parallel,
    load_weights,
    means_exact,
    no_stages,
    offloads_experts,
    open_checkpoint,
    without_activation_format,
)
from .formats import E2M1, E2M3, FORMATS, INT4, INT8
from .models.engine.options import check_cache_options, set_default_cache_format
from .models.layers import find_layers
from .models.packing import check_packable, install_packed, pack_model
from .models.plan import make_plan
from .models.recipe import RecipeLike, to_recipe
from .models.special_tokens import cache_special_tokens
from .models.token_tables import from_tokenizer
from .parallel.communicator import Communicator

Model = TypeVar("Model", bound=nn.Module)


def load(
    name_or_path: str | os.PathLike[str],
    recipe: RecipeLike | None = None,
    device: torch.device | str = "cpu",
    dtype: torch.dtype | None = None,
    *,
    activation_format: str | None = None,
    method: str = "nearest",
    calibration: Text | None = None,
    requantize: bool = False,
    kv_cache_format: str | None = None,
    experts_device: torch.device | str | None = None,
    expert_parallel: Any = None,
    mxfp6_proposal: bool = False,
    revision: str | None = None,
    token: str | bool | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
) -> Any:
    """Loads a transformers causal language model whose weights stay packed.

    Only one tensor of the original is in memory at a time, or one layer while calibrating.
    To write calibration text, the whole model is held in mxint8.

    Args:
        name_or_path: A folder with safetensors files, a GGUF file, or a name on the Hugging Face
            Hub: "org/repo", "org/repo/file.gguf" or "org/repo:Q4_K_M".
        recipe: A Recipe, a TOML file of one, or a name such as "mxfp4_moe". None takes the
            weights as they are stored.
        device: Where the model goes.
        dtype: The dtype of activations and unpacked weights; None takes the checkpoint's.
        activation_format: Replaces the recipe's own, or the one that the model was saved with.
            "none" keeps activations exact.
        method: "nearest", "search", "gptq" or "best".
        calibration: Text for the last three: the text itself, a Path to it, or token ids.
        requantize: Lets the recipe change weights that are quantized in another format, such as
            FP8. They are then rounded a second time.
        kv_cache_format: "mxint8" or "mxfp8": the default of `generate` for this model.
        experts_device: "cpu" keeps the routed experts, which must be packed, in host memory and
            runs them there. Quantizing and calibrating then run on the CPU too.
        expert_parallel: A process group, each of whose ranks then holds a shard of the experts.
        mxfp6_proposal: Reads GGUF type ids 40 and 41 as MXFP6, as a closed llama.cpp proposal did.
        revision: The branch, tag or commit on the Hub; None takes the main branch.
        token: For a gated or private model; None takes HF_TOKEN, or that of `hf auth login`.
        cache_dir: Where downloads are kept; None takes the Hub's usual cache.
    """
    # A rank that cannot open its checkpoint must not leave the others waiting.
    comm = None if expert_parallel is None else Communicator(expert_parallel)
    with comm.raise_on_all_ranks() if comm else contextlib.nullcontext():
        if comm is not None:
            comm.follow(torch.device(device))
            if calibrates(method, calibration):
                raise ValueError("every rank would calibrate; quantize and save the model first")
            refuse_offload_across_ranks(device, experts_device)
        check_cache_options(kv_cache_format)
        source, activation_format = open_to_load(
            name_or_path,
            recipe,
            device,
            dtype,
            activation_format=activation_format,
            method=method,
            calibration=calibration,
            requantize=requantize,
            mxfp6_proposal=mxfp6_proposal,
            hub=HubOptions(revision, token, cache_dir),
            experts_device=experts_device,
        )
    if expert_parallel is not None:
        model = load_expert_parallel(source, activation_format, device, expert_parallel)
    else:
        model = load_weights(source, activation_format, device, experts_device=experts_device)
    set_default_cache_format(model, kv_cache_format)
    return model


def refuse_offload_across_ranks(
    device: torch.device | str, experts_device: torch.device | str | None
) -> None:
    check_options(None, None, device, None)
    if offloads_experts(device, experts_device):
        raise ValueError(
            "expert parallelism runs each rank's experts on its own device; leave out "
            "--experts-device (experts_device), or run one process"
        )


def open_to_load(
    name_or_path: str | os.PathLike[str],
    recipe: RecipeLike | None,
    device: torch.device | str,
    dtype: torch.dtype | None = None,
    *,
    activation_format: str | None,
    method: str = "nearest",
    calibration: Text | None = None,
    requantize: bool,
    mxfp6_proposal: bool,
    hub: HubOptions,
    advises: bool = False,
    experts_device: torch.device | str | None = None,
) -> tuple[Checkpoint, str | None]:
    """Checks `load`'s arguments, and returns the checkpoint and activation format to load."""
    is_exact = means_exact(activation_format)
    activation_format = None if is_exact else activation_format
    checked = check_options(recipe, activation_format, device, dtype)
    check_method(method, checked, calibration)
    offloads = offloads_experts(device, experts_device)
    if requantize and checked is None:
        raise ValueError("requantizing needs a recipe to name the new formats; give one as well")
    source = open_checkpoint(name_or_path, dtype, mxfp6_proposal, hub, checked)
    if is_exact:
        source = without_activation_format(source)
        checked = checked and dataclasses.replace(checked, activation_format=None)
    if checked is not None:
        if advises:
            advise(source, checked)
        # Even one layer's experts may not fit the GPU.
        where = "cpu" if offloads else device
        source = quantize_by_method(
            source, checked, method, calibration, None, where, no_stages, requantize
        )
    if offloads:
        layers_to_offload(source)
    return source, activation_format


def prefers_mxint8(source: Checkpoint, device: torch.device | str, kind: str | None = None) -> bool:
    """Whether mxint8 activations would be faster, in a checkpoint that has chosen no others.

    They are on a CPU, if all packed weights have the integer GEMM. With any other weights they
    would keep prefill off the bfloat16 GEMM. With a `kind`, only those weights count.
    """
    names = {name for name, weight in source.packable.items() if kind in (None, weight.kind)}
    stored = [tensor for name, tensor in source.tensors.items() if name in names]
    elements = {FORMATS[tensor.format].element for tensor in stored if tensor.is_packed}
    is_open = torch.device(device).type == "cpu" and source.record.activation_format is None
    return is_open and bool(elements) and elements <= {E2M1, E2M3, INT4, INT8}


def quantize_model(
    model: Model,
    recipe: RecipeLike,
    *,
    activation_format: str | None = None,
    method: str = "nearest",
    calibration: Text | None = None,
    tokenizer: Any = None,
) -> Model:
    """Packs a model's weights in place, and returns the model. An error leaves it as it was.

    Args:
        model: A transformers model, or any module with linear layers inside it. Calibration
            needs a transformers causal language model.
        recipe: A Recipe, a TOML file of one, or a name such as "mxfp4_moe".
        activation_format: Replaces the recipe's own.
        method: "nearest", "search", "gptq" or "best".
        calibration: Text for the last three: the text itself, a Path to it, or token ids.
        tokenizer: Encodes the text and gives the stop tokens, if the model's folder has none.
    """
    recipe = to_recipe(recipe, activation_format)
    check_method(method, recipe, calibration)
    check_packable(model)
    cache_special_tokens(model, from_tokenizer(tokenizer))
    if not calibrates(method, calibration):
        pack_model(model, recipe, method)
        return model
    source, device = checkpoint_of(model, tokenizer), next(model.parameters()).device
    result = quantize_by_method(source, recipe, method, calibration, None, device, no_stages)
    # `source` lists the layers that the config implies, so an edited model needs its own plan.
    is_edited = find_layers(model).weights != list(source.packable.values())
    plan = make_plan(model, recipe) if is_edited else planned(source, result)
    install_packed(model, recipe, plan, lambda n, _: result.tensors[n].read(), result.record.origin)
    return model
