"""The vLLM plug-in, `--quantization microscale`. vLLM finds it through its entry point.

vLLM calls `register` in every process that it starts, so this imports none of our kernels.
"""


def register() -> None:
    from vllm.model_executor.layers.quantization import register_quantization_config

    from .config import NAME, Config

    register_quantization_config(NAME)(Config)
