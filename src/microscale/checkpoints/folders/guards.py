"""Settings in config.json that stop an engine which would otherwise misread the folder.

A warning at save time does not reach whoever downloads the folder. Each guard is a setting that
only one engine reads, and whose value that engine refuses with an error that quotes it.
"""

from typing import Any

from ..engines import Verdict

_TRANSFORMERS_KEY = "transformers_weights"  # otherwise the name of a safetensors file
_SGLANG_KEY = "linear_fp8_config"


def add_guards(settings: dict[str, Any], verdicts: dict[str, Verdict]) -> None:
    """`settings` are those of config.json."""
    if (stock := verdicts["transformers"]).reads is False:
        message = (
            f"this folder is not for stock transformers, which {stock.note}. Run `import "
            "microscale.hf` before from_pretrained, or make a plain copy with `microscale convert "
            "FOLDER -o PLAIN --dequantize`"
        )
        for config in (settings, settings.get("text_config") or {}):
            config[_TRANSFORMERS_KEY] = message
    if (sglang := verdicts["SGLang"]).reads is False:
        message = f"(this folder is not for SGLang, which {sglang.note})"
        settings["quantization_config"][_SGLANG_KEY] = {"activation_scheme": message}


def guarded_engines(settings: dict[str, Any]) -> set[str]:
    quantization = settings.get("quantization_config") or {}
    found = {
        "transformers": _TRANSFORMERS_KEY in settings and not named_weights(settings),
        "SGLang": _SGLANG_KEY in quantization,
    }
    return {engine for engine, is_guarded in found.items() if is_guarded}


def named_weights(settings: dict[str, Any]) -> str | None:
    """The weights' file or index, where the setting has its ordinary meaning."""
    name = settings.get(_TRANSFORMERS_KEY)
    is_file = isinstance(name, str) and name.endswith((".safetensors", ".safetensors.index.json"))
    return name if is_file else None


def remove_guard(config: Any) -> None:
    """From a transformers configuration, whose model may next be saved in another form."""
    if not named_weights(vars(config)):
        vars(config).pop(_TRANSFORMERS_KEY, None)
