"""verl's vLLM rollout, with a recipe for `quantization`. The vLLM plug-in quantizes each update.

verl has no hook for a quantizer, so this overrides two private methods of its server.
"""

import json
from typing import Any

import ray
from verl.workers.rollout.vllm_rollout.vllm_async_server import vLLMHttpServer

from ...models.recipe import to_recipe
from . import MERGE_REMEDY, check_version, gets_adapters, wants_dither

_PLUG_IN = "microscale"


class Server(vLLMHttpServer):  # type: ignore[misc]
    def _apply_quantization(self) -> tuple[str, dict[str, Any]]:
        return _PLUG_IN, {}

    def _preprocess_engine_kwargs(self, engine_kwargs: dict[str, Any]) -> None:
        super()._preprocess_engine_kwargs(engine_kwargs)
        given = engine_kwargs.get("additional_config", {})
        given = json.loads(given) if isinstance(given, str) else dict(given)
        dither = wants_dither(self.config, self.model_config)
        ours = {"recipe": self.config.quantization, "dither": dither}
        engine_kwargs["additional_config"] = given | {_PLUG_IN: ours | given.get(_PLUG_IN, {})}


def use_plug_in(replica: Any) -> None:
    """Checks a vLLM replica's settings here in the driver, and makes it start our server."""
    config = replica.config
    check_version()
    to_recipe(config.quantization)
    wants_dither(config, replica.model_config)
    if config.checkpoint_engine.backend == "delta_sharded":
        raise ValueError(
            f"quantization={config.quantization} needs whole tensors, which the delta_sharded "
            "checkpoint engine does not send; use another"
        )
    if gets_adapters(replica.model_config):
        # verl calls WeightsMapper.get_unstacked_mapper, which that release of vLLM lacks.
        raise ValueError(
            "verl 0.9 cannot send LoRA adapters to the release of vLLM that "
            f"quantization={config.quantization} needs; {MERGE_REMEDY}"
        )
    replica.server_class = ray.remote(Server)
