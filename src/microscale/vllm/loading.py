"""vLLM's model loaders, extended for models that use the plug-in. Other models load as before."""

import functools
import logging
from typing import Any

import torch
from vllm.logger import init_logger
from vllm.model_executor import model_loader

from ..backends import backend_for
from ..display import size_text
from .config import Config, layer_index
from .layers import Packing, pack_layers
from .receiver import Receiver
from .source import Source

LOAD_FORMATS = ("auto", "hf", "safetensors", "dummy")
_SOURCE = "microscale_source"  # The attribute of the model that holds its Source.

logger = init_logger("vllm.microscale")


class _Packs:
    """A mixin for one of vLLM's loaders."""

    _source: Source | None = None

    def load_model(self: Any, vllm_config: Any, model_config: Any, prefix: str = "") -> Any:
        config = vllm_config.quant_config
        if not isinstance(config, Config) or model_config is not vllm_config.model_config:
            return super().load_model(vllm_config, model_config, prefix)  # type: ignore[misc]
        _check_settings(vllm_config)
        device = vllm_config.load_config.device or vllm_config.device_config.device
        self._like = torch.empty(0, dtype=model_config.dtype, device=device)
        self._source = source = Source(vllm_config, self._like.device)
        # The model's own loader gets floats, so it must not expect the checkpoint's layout.
        for own in (model_config.hf_config, model_config.hf_text_config):
            vars(own).pop("quantization_config", None)
        config.expert_layers = set(map(layer_index, source.gates))
        self.enable_weights_track = True  # By default only unquantized models are checked.
        try:
            return super().load_model(vllm_config, model_config, prefix)  # type: ignore[misc]
        finally:
            config.expert_layers = self._source = None

    def load_weights(self: Any, model: Any, model_config: Any) -> None:
        super().load_weights(model, model_config)  # type: ignore[misc]
        if self._source is not None:
            self._packing.check_floats_are_loaded()
            _report(self._packing, self._source, self._like.device)

    def track_weights_loading(self, model: Any, loaded: set[str], quantized: bool = False) -> None:
        super().track_weights_loading(model, loaded, quantized and not self._source)  # type: ignore[misc]

    def create_model(self: Any, vllm_config: Any, model_config: Any, prefix: str = "") -> Any:
        model = super().create_model(vllm_config, model_config, prefix)  # type: ignore[misc]
        if (source := self._source) is None:
            return model
        with torch.device("cpu"), torch.no_grad():  # vLLM has made the model's device the default.
            self._packing = packing = pack_layers(model, source, self._like)
        Receiver(model, model_config, source, packing, self._like)
        setattr(model, _SOURCE, source)
        if vllm_config.load_config.load_format == "dummy":
            for shard in {shard for own in packing.shards.values() for shard in own}:
                shard.fill_with_dummies(source.scale_rule)
        return model

    def get_all_weights(self, model_config: Any, model: Any) -> Any:
        if (source := getattr(model, _SOURCE, None)) is None:
            return super().get_all_weights(model_config, model)  # type: ignore[misc]
        return source.checkpoint if self._source else source.reopened()


@functools.cache
def register_loaders() -> None:
    # vLLM warns of each loader that is replaced, which is no news to someone who asked for ours.
    log = logging.getLogger(model_loader.__name__)
    was_disabled, log.disabled = log.disabled, True
    for load_format in LOAD_FORMATS:
        is_dummy = load_format == "dummy"
        stock = model_loader.DummyModelLoader if is_dummy else model_loader.DefaultModelLoader
        model_loader.register_model_loader(load_format)(type(stock.__name__, (_Packs, stock), {}))
    log.disabled = was_disabled


def _check_settings(vllm_config: Any) -> None:
    offload = vllm_config.offload_config
    if offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size:
        raise ValueError(
            "--quantization microscale does not offload weights; leave that option out"
        )
    if vllm_config.model_config.quantization_config is not None:
        raise ValueError(
            "--quantization microscale takes no --quantization-config; give it a recipe, as in "
            """--additional-config '{"microscale": {"recipe": "mxfp4_moe"}}'"""
        )


def _report(packing: Packing, source: Source, device: torch.device) -> None:
    shards = {shard for own in packing.shards.values() for shard in own if shard.format}
    logger.info(
        "microscale holds %s of weights in %s, with %s activations; kernels: %s",
        size_text(sum(shard.weight.nbytes for shard in shards)),
        ", ".join(sorted({format.name for format in source.formats.values()})),
        source.activation_format or "exact",
        backend_for(device).describe(device),
    )
