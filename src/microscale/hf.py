"""Importing this teaches transformers' `from_pretrained` every folder that microscale saves.

Such a model's weights stay packed. Other compressed-tensors folders load as they did before.
"""

import dataclasses
import functools
import os
from pathlib import Path
from typing import Any

import torch
from transformers.quantizers import auto
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from .checkpoints.folders.files import Folder
from .checkpoints.folders.guards import remove_guard
from .checkpoints.folders.reading import open_folder
from .checkpoints.loading import load_weights
from .checkpoints.progress import no_progress
from .checkpoints.saving import checkpoint_of, write
from .checkpoints.target import check_target
from .checkpoints.transforms import quantized
from .formats import get_activation_format
from .models.layers import owner_of
from .models.recipe import Recipe, RecipeLike, to_recipe

__all__ = ["MicroscaleConfig"]


@auto.register_quantization_config("microscale")
class MicroscaleConfig(QuantizationConfigMixin):
    """As `quantization_config=` of `from_pretrained`, quantizes a model while it loads.

    Args:
        recipe: A Recipe, a TOML file of one, or a name such as "mxfp4_moe".
        activation_format: Replaces the recipe's own.
    """

    def __init__(
        self, recipe: RecipeLike | None = None, *, activation_format: str | None = None
    ) -> None:
        get_activation_format(activation_format)
        self.quant_method = "microscale"  # type: ignore[assignment]
        # As plain data, since transformers prints and copies its configurations as JSON.
        self.recipe = None if recipe is None else dataclasses.asdict(to_recipe(recipe))
        self.activation_format = activation_format

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], *_: Any, **__: Any) -> "MicroscaleConfig":
        """A saved folder's settings are read with its tensors."""
        recipe, rounding = config_dict.get("recipe"), config_dict.get("activation_format")
        return cls(Recipe(**recipe) if recipe else None, activation_format=rounding)


@auto.register_quantizer("microscale")
class _Quantizer(HfQuantizer):
    """Shows transformers an empty model to load, and then fills the real one as `load` does."""

    quantization_config: MicroscaleConfig

    def update_attn_implementation(self, config: Any) -> Any:
        """The one hook that sees the configuration before transformers looks for the weights."""
        remove_guard(config)
        return config

    def update_device_map(self, device_map: Any) -> Any:
        if isinstance(device_map, str):  # "auto" and its kin
            device_map = {"": "cuda:0" if torch.cuda.is_available() else "cpu"}
        places = set((device_map or {"": "cpu"}).values())
        if len(places) != 1 or "disk" in places:
            raise ValueError("microscale puts a model on one device; give a device_map of one")
        self._device = places.pop()
        return device_map and {"": self._device}

    def _process_model_before_weight_loading(self, model: Any, **options: Any) -> None:
        files = [Path(file) for file in options.get("checkpoint_files") or ()]
        if not files or any(file.suffix != ".safetensors" for file in files):
            raise ValueError("microscale loads safetensors files only; it does not unpickle")
        for copy, original in model.all_tied_weights_keys.items():  # it would tie them later
            setattr(*owner_of(model, copy), model.get_parameter(original))
        with torch.device("cpu"):  # transformers calls this with the meta device as the default
            self._source = open_folder(Folder(files[0].parent), None, model, files)
        empty = {
            "_modules": {},
            "_parameters": {"device_marker": torch.nn.Parameter(torch.empty(0))},
            "_buffers": {},
            "all_tied_weights_keys": {},
            "_keys_to_ignore_on_load_unexpected": {".*"},
            "_keys_to_ignore_on_load_missing": {".*"},
        }
        self._hidden = {key: getattr(model, key) for key in empty}
        vars(model).update(empty)

    def _process_model_after_weight_loading(self, model: Any, **options: Any) -> Any:
        vars(model).update(self._hidden)
        settings = self.quantization_config
        source = self._source
        if settings.recipe:
            source = quantized(source, Recipe(**settings.recipe), self._device)
        load_weights(source, settings.activation_format, self._device)
        del self._source, self._hidden
        model.save_pretrained = functools.partial(_save_pretrained, model)
        return model

    def update_weight_conversions(self, weight_conversions: Any, model: Any = None) -> list[Any]:
        return []

    def is_serializable(self, *_: Any, **__: Any) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True  # adapters over the packed weights are


def _save_pretrained(model: Any, save_directory: str | os.PathLike[str], **options: Any) -> None:
    """Replaces a model that is there, and leaves a tokenizer alone, as transformers' own does."""
    if options.get("push_to_hub"):
        raise ValueError("microscale does not upload; save the folder, then use `hf upload`")
    if options.get("is_main_process", True):
        target = check_target(save_directory, force=True, packed=False)
        write(checkpoint_of(model), dataclasses.replace(target, keeps_tokenizer=True), no_progress)


@dataclasses.dataclass(frozen=True)
class _SharedLayout:
    """Stands where transformers looks up a layout's settings, and takes our own folders."""

    stock: Any

    def from_dict(self, config_dict: dict[str, Any], *arguments: Any, **options: Any) -> Any:
        kind = MicroscaleConfig if "microscale" in config_dict else self.stock
        return kind.from_dict(config_dict, *arguments, **options)


for _method in ("compressed-tensors", "mxfp4"):
    _configs: dict[str, Any] = auto.AUTO_QUANTIZATION_CONFIG_MAPPING
    _configs[_method] = _SharedLayout(_configs[_method])
