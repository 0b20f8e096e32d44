"""Loads saved LoRA adapters onto a model, and switches among them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .packing import embedding_weight

# peft changes the base weights as it loads an adapter that began in one of these ways.
_REWRITING = ("pissa", "olora", "corda", "loftq", "lora_ga")


def check_adapter(source: str, is_shared: bool, **hub: Any) -> None:
    """Refuses an adapter before the model loads. A shared model also runs without it."""
    import peft

    path = Path(source)
    if (path.exists() or len(path.parts) != 2) and not (path / "adapter_config.json").is_file():
        raise FileNotFoundError(f"{source} has no adapter_config.json; give an adapter's folder")
    try:
        config: Any = peft.PeftConfig.from_pretrained(source, **hub)
    except Exception as error:  # peft raises many types.
        raise ValueError(f"cannot read the adapter {source}: {error}") from error
    if config.peft_type != "LORA":
        raise ValueError(f"{source} is not a LoRA adapter; merge it into its model first")
    if is_shared and (config.bias != "none" or rewrites_weights(config)):
        raise ValueError(f"{source} changes the model's own weights; merge it, and serve that")


def rewrites_weights(config: Any) -> bool:
    return str(config.init_lora_weights).startswith(_REWRITING)


def with_adapters(model: Any, sources: Sequence[str], **hub: Any) -> Any:
    """Returns peft's wrapper of the model, with the first adapter active."""
    import peft

    device = str(embedding_weight(model).device)
    options = {"strict_adapter_check": "error", "torch_device": device, **hub}
    for index, source in enumerate(sources):
        try:
            if index:
                model.load_adapter(source, _name(index), **options)
            else:
                model = peft.PeftModel.from_pretrained(model, source, _name(index), **options)
        except Exception as error:
            raise ValueError(f"the adapter {source} does not fit this model: {error}") from error
    return model.eval()


def select_adapter(model: Any, index: int | None) -> None:
    """Activates one of the sources of `with_adapters`, or none."""
    if index is None:
        model.base_model.disable_adapter_layers()
    else:
        model.base_model.enable_adapter_layers()
        model.set_adapter(_name(index), inference_mode=True)


def _name(index: int) -> str:
    return f"adapter{index}"  # It becomes a module's name, which a user's own might not suit.
