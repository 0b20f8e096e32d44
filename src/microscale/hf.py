"""Importing this module lets transformers' `from_pretrained` read every folder microscale saves.

Such a model's weights stay packed. Other compressed-tensors folders load as they did before.
"""

import contextlib
import dataclasses
import functools
import os
from pathlib import Path
from typing import Any

import torch
from transformers.distributed.configuration_utils import DistributedConfig
from transformers.quantizers import auto
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from .checkpoints import check_target, checkpoint_of, load_weights, no_progress, quantized, write
from .checkpoints.engines import remove_guard
from .checkpoints.folders.files import Folder
from .checkpoints.folders.reading import open_folder
from .formats import get_activation_format
from .models.layers import owner_of
from .models.recipe import Recipe, RecipeLike, to_recipe
from .transformers_private import ignorable_keys, set_ignorable_keys

__all__ = ["MicroscaleConfig"]


@auto.register_quantization_config("microscale")
class MicroscaleConfig(QuantizationConfigMixin):
    """Pass this as `quantization_config=` of `from_pretrained` to quantize a model while it loads.

    Args:
        recipe: A Recipe, a TOML file of one, or a name such as "mxfp4_moe".
        activation_format: Replaces the recipe's own.
    """

    def __init__(
        self, recipe: RecipeLike | None = None, *, activation_format: str | None = None
    ) -> None:
        get_activation_format(activation_format)
        self.quant_method = "microscale"  # type: ignore[assignment]
        # The recipe is kept as a dict, since transformers prints and copies configurations as JSON.
        self.recipe = None if recipe is None else dataclasses.asdict(to_recipe(recipe))
        self.activation_format = activation_format

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], *_: Any, **__: Any) -> "MicroscaleConfig":
        """Builds the config from a dict. Layout settings are skipped, and read with the tensors."""
        recipe, format = config_dict.get("recipe"), config_dict.get("activation_format")
        return cls(Recipe(**recipe) if recipe else None, activation_format=format)


@auto.register_quantizer("microscale")
class _Quantizer(HfQuantizer):
    """Lets transformers build the model on the meta device, then fills it like microscale.load."""

    quantization_config: MicroscaleConfig

    def update_attn_implementation(self, config: Any) -> Any:
        """Removes the config.json setting that stops plain transformers from loading this folder.

        No other hook runs before the weight files are looked up.
        """
        remove_guard(config)
        return config

    def update_device_map(self, device_map: Any) -> Any:
        if isinstance(device_map, str):  # A string names a strategy, such as "auto".
            device_map = {"": "cuda:0" if torch.cuda.is_available() else "cpu"}
        places = set((device_map or {"": "cpu"}).values())
        if len(places) != 1 or "disk" in places:
            raise ValueError("microscale puts a model on one device; give a device_map of one")
        self._device = places.pop()
        return device_map and {"": self._device}

    def preprocess_model(self, model: Any, dtype: Any = None, **options: Any) -> None:
        super().preprocess_model(model, dtype, **options)
        if isinstance(getattr(model.config, "distributed_config", None), DistributedConfig):
            raise ValueError("microscale puts a model on one device; leave out distributed_config")
        files = [Path(file) for file in options.get("checkpoint_files") or ()]
        if not files or any(file.suffix != ".safetensors" for file in files):
            raise ValueError("microscale loads safetensors files only; it does not unpickle")
        for copy, original in model.all_tied_weights_keys.items():  # transformers ties them later.
            setattr(*owner_of(model, copy), model.get_parameter(original))
        with torch.device("cpu"):  # transformers calls this hook with meta as the default device.
            self._source = open_folder(Folder(files[0].parent), None, model, files)

        # transformers reads, allocates and initializes only the tensors that the state dict lists.
        # So empty it, and the parameters stay on the meta device until `postprocess_model`.
        self._undo = undo = contextlib.ExitStack()
        undo.enter_context(model.register_state_dict_post_hook(lambda _, state, *__: state.clear()))
        undo.callback(set_ignorable_keys, model, ignorable_keys(model))
        set_ignorable_keys(model, [".*"])
        # Hub kernels would replace `forward` methods with code that cannot read packed weights.
        model.set_use_kernels = lambda *_, **__: None
        undo.callback(delattr, model, "set_use_kernels")

    def postprocess_model(self, model: Any, **options: Any) -> Any:
        self._undo.close()
        super().postprocess_model(model, **options)
        settings, source = self.quantization_config, self._source
        if settings.recipe:
            source = quantized(source, Recipe(**settings.recipe), self._device)
        load_weights(source, settings.activation_format, self._device)
        del self._source, self._undo
        model.save_pretrained = functools.partial(_save_pretrained, model)
        return model

    def update_weight_conversions(self, weight_conversions: Any, model: Any = None) -> list[Any]:
        return []

    def is_serializable(self, *_: Any, **__: Any) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True  # Adapters on top of the packed weights can be trained.


def _save_pretrained(model: Any, save_directory: str | os.PathLike[str], **options: Any) -> None:
    """Saves as `save_pretrained` would: replaces an existing model, but keeps its tokenizer."""
    if options.get("push_to_hub"):
        raise ValueError("microscale does not upload; save the folder, then use `hf upload`")
    if options.get("is_main_process", True):
        target = check_target(save_directory, force=True, packed=False)
        write(checkpoint_of(model), dataclasses.replace(target, keeps_tokenizer=True), no_progress)


@dataclasses.dataclass(frozen=True)
class _SharedLayout:
    """Wraps a quant_method's config class, so that folders we saved get a MicroscaleConfig."""

    stock: Any

    def from_dict(self, config_dict: dict[str, Any], *arguments: Any, **options: Any) -> Any:
        kind = MicroscaleConfig if "microscale" in config_dict else self.stock
        return kind.from_dict(config_dict, *arguments, **options)


for _method in ("compressed-tensors", "mxfp4"):
    _configs: dict[str, Any] = auto.AUTO_QUANTIZATION_CONFIG_MAPPING
    _configs[_method] = _SharedLayout(_configs[_method])
