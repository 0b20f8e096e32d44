"""The model as microscale sees it: its formats, and its tensors under their published keys."""

import dataclasses
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import CONFIG_MAPPING

from ..arguments import check_shape
from ..checkpoints import (
    Checkpoint,
    HubOptions,
    means_exact,
    open_checkpoint,
    parameters_of,
    quantized,
)
from ..checkpoints.checkpoint import LazyTensor
from ..checkpoints.folders.conversions import Reverter
from ..checkpoints.folders.files import Folder
from ..checkpoints.skeleton import build_skeleton
from ..display import listed
from ..formats import FORMATS, Format, get_activation_format
from ..models.layers import find_gate, find_layers, owner_of
from ..models.recipe import Recipe, to_recipe
from ..numerics.gates import Gate
from ..transformers_private import with_stock_configs
from .config import NAME
from .shards import other_format

_DEFAULT_RECIPE = "mxfp8"


@dataclasses.dataclass(frozen=True)
class Settings:
    """What `--additional-config '{"microscale": {...}}'` holds. docs/vllm.md describes it."""

    recipe: str | None = None
    activation_format: str | None = None
    requantize: bool = False
    dither: bool = False

    @classmethod
    def of(cls, vllm_config: Any) -> "Settings":
        additional = vllm_config.additional_config
        given = additional.get(NAME, {}) if isinstance(additional, dict) else {}
        kinds: dict[str, Any] = {field.name: field.type for field in dataclasses.fields(cls)}
        is_valid = isinstance(given, dict) and all(
            isinstance(value, kinds.get(key, ())) for key, value in given.items()
        )
        if not is_valid:
            raise ValueError(
                f"--additional-config has {given!r} under {NAME}, which takes the names recipe "
                "and activation_format, and the booleans requantize and dither"
            )
        return cls(**given)


class Source:
    """Opens the checkpoint that vLLM was given, with any recipe applied as its tensors are read."""

    def __init__(self, vllm_config: Any, device: torch.device) -> None:
        self._config, self._device = vllm_config, device
        settings = self.settings = Settings.of(vllm_config)
        if not means_exact(settings.activation_format):
            get_activation_format(settings.activation_format)
        if settings.requantize and settings.recipe is None:
            raise ValueError(
                "requantizing needs a recipe to name the new formats; give one as well"
            )
        recipe = None if settings.recipe is None else to_recipe(settings.recipe)

        stored = self._open(recipe, needs_values=vllm_config.load_config.load_format != "dummy")
        if recipe is None and not any(tensor.is_packed for tensor in stored.tensors.values()):
            recipe = to_recipe(_DEFAULT_RECIPE)
        self.checkpoint = checkpoint = self._quantized(stored, recipe)
        self.skeleton = checkpoint.skeleton
        self.formats: dict[str, Format] = {
            name: FORMATS[checkpoint.tensors[name].format]
            for name in checkpoint.packable
            if checkpoint.tensors[name].is_packed
        }
        self.layers = find_layers(self.skeleton)
        experts = [name for name in self.formats if checkpoint.packable[name].kind == "experts"]
        self.gates = {name: self._gate(name) for name in experts}
        chosen = settings.activation_format or checkpoint.record.activation_format
        self.activation_format = None if means_exact(chosen) else chosen
        made_by = checkpoint.record.origin.get("recipe")
        self.scale_rule = made_by.get("scale_rule") if isinstance(made_by, dict) else None

    @functools.cached_property
    def recipe(self) -> Recipe:
        """The recipe that gives new float weights the formats that the model has."""
        names = {weight.names[0] for weight in self.layers.weights}
        formats = {name: format.name for name, format in self.formats.items() if name in names}
        return Recipe(scale_rule=self.scale_rule, overrides=formats)

    def reopened(self) -> Checkpoint:
        """Opens the checkpoint again, since vLLM may have been told of a new one."""
        stored = self._open(None, needs_values=True)
        self._check_same_model(stored)
        self._check_same_formats(stored)
        return self._quantized(stored, self.recipe)

    def published(self, name: str, values: Tensor) -> Iterator[tuple[str, Tensor]]:
        """Yields a state dict entry as a float checkpoint has it, which is what vLLM loads best."""
        # If a checkpoint stores a tied head as well, vLLM unties it and expects both.
        is_untied = self._config.model_config.word_embeddings_untied_by_checkpoint
        for own in self.tied_names[name] if is_untied else [name]:
            if self._naming.reverts(own):
                yield from self._naming.revert(own, values).items()
            else:
                yield from self._naming.matrices(own, values)

    @functools.cached_property
    def tied_names(self) -> dict[str, list[str]]:
        """All the names of each state dict entry, by its first."""
        return {first: names for first, (_, names) in parameters_of(self.skeleton).items()}

    @functools.cached_property
    def _naming(self) -> Reverter:
        tensors = self.checkpoint.tensors
        floats = {name: dataclasses.replace(t, format="float32") for name, t in tensors.items()}
        return Reverter(self.skeleton, floats)

    def _check_same_model(self, stored: Checkpoint) -> None:
        """vLLM's loaders and our shards take the rows that they want, and would crop the rest."""
        ours, theirs = parameters_of(self.skeleton), parameters_of(stored.skeleton)
        remedy = "restart vLLM to change models"
        if extra := theirs.keys() - ours.keys():
            raise ValueError(
                f"{stored.name} holds {listed(extra)}, for which the running model has no place; "
                f"{remedy}"
            )
        if missing := ours.keys() - theirs.keys():
            raise ValueError(f"{stored.name} lacks {listed(missing)}; {remedy}")
        for name, (param, _) in theirs.items():
            check_shape(name, param.shape, ours[name][0].shape, f"in the running model; {remedy}")

    def _check_same_formats(self, stored: Checkpoint) -> None:
        for name in (weight.names[0] for weight in self.layers.weights):
            tensor, ours = stored.tensors[name], self.formats.get(name)
            theirs = tensor.format if tensor.is_packed else ours and tensor.expanded_from
            if theirs and not (ours and (self.settings.requantize or theirs == ours.name)):
                raise other_format(name, theirs, ours)

    def _gate(self, name: str) -> Gate:
        module, _ = owner_of(self.skeleton, name)
        if (gate := find_gate(module)) is None:
            raise ValueError(
                f"microscale has no fused kernel for {type(module).__name__}, which vLLM needs to "
                f"run {name} packed; use a recipe without experts"
            )
        return gate

    # vLLM has config classes of its own for some types, from which transformers builds no model.
    @with_stock_configs(CONFIG_MAPPING)
    def _open(self, recipe: Recipe | None, needs_values: bool) -> Checkpoint:
        model, cache = self._config.model_config, self._config.load_config.download_dir
        is_local = Path(model.model).exists()
        hub = HubOptions() if is_local else HubOptions(model.revision, model.hf_token, cache)
        if needs_values or model.model_arch_config.quantization_config:
            return open_checkpoint(model.model, model.dtype, hub=hub, recipe=recipe)
        # Dummy weights need only the configuration.
        skeleton = build_skeleton(*Folder(model.model, hub).configs(), model.model, model.dtype)
        tensors = {
            name: LazyTensor(tuple(param.shape), "float32", param.nbytes, param.detach)
            for name, (param, _) in parameters_of(skeleton).items()
        }
        return Checkpoint(model.model, skeleton, tensors)

    def _quantized(self, stored: Checkpoint, recipe: Recipe | None) -> Checkpoint:
        if recipe is None:
            return stored
        return quantized(stored, recipe, self._device, self.settings.requantize)
