"""The quantization config that vLLM knows us by. It imports the rest only once it is used."""

from typing import Any

import torch
import vllm
from vllm.model_executor.layers.quantization import QuantizationConfig

NAME = "microscale"
_SUPPORTED = "0.36"


def check_version() -> None:
    if not vllm.__version__.startswith(f"{_SUPPORTED}."):
        raise ValueError(
            f"microscale's plug-in supports vLLM {_SUPPORTED}, but this is {vllm.__version__}; "
            f"run `pip install 'vllm=={_SUPPORTED}.*'`"
        )


def layer_index(name: str) -> int | None:
    """Returns the first number in a dotted name, on which vLLM and transformers agree."""
    return next((int(part) for part in name.split(".") if part.isdecimal()), None)


class Config(QuantizationConfig):  # type: ignore[misc]
    """Gives layers placeholder weights. The loader in loading.py decides what each one holds."""

    def __init__(self) -> None:
        check_version()
        super().__init__()
        # The indices of the layers with packed experts. The loader sets it while it builds a model.
        self.expert_layers: set[int | None] | None = None
        _register_loaders()

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        _register_loaders()  # A worker gets its config by pickle, just before it picks a loader.

    def get_name(self) -> str:
        return NAME

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.float32, torch.bfloat16, torch.float16]

    @classmethod
    def get_min_capability(cls) -> int:
        return 80

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Config":
        return cls()

    @classmethod
    def override_quantization_method(
        cls, hf_quant_cfg: dict[str, Any], user_quant: str | None, hf_config: Any = None
    ) -> str | None:
        return NAME if user_quant == NAME else None

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        from vllm.model_executor.layers.fused_moe import RoutedExperts
        from vllm.model_executor.layers.linear import LinearBase

        from .loading import LOAD_FORMATS
        from .methods import ExpertsMethod, LinearMethod

        if not isinstance(layer, LinearBase | RoutedExperts):
            return None  # Many models build embeddings without asking, so all are replaced later.
        if self.expert_layers is None:
            raise ValueError(
                f"--quantization microscale needs a --load-format of {', '.join(LOAD_FORMATS)}, "
                "and builds no draft model"
            )
        if isinstance(layer, LinearBase):
            return LinearMethod()
        if layer_index(prefix) not in self.expert_layers:
            return None
        if layer.moe_config.is_lora_enabled:
            raise ValueError(
                f"--enable-lora would adapt {prefix}, but packed experts take no adapter; name "
                "only linear layers, as in --lora-target-modules qkv_proj o_proj, or use a recipe "
                "without experts"
            )
        return ExpertsMethod(layer.moe_config)


def _register_loaders() -> None:
    from .loading import register_loaders

    register_loaders()
