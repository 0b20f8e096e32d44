"""Registers verl's `rollout.name=microscale`, and lets `rollout.name=vllm` take a recipe.

Only this module and vllm.py use verl's private names.
"""

from typing import Any

import verl
from transformers import PreTrainedConfig
from verl.utils.config import omega_conf_to_dataclass
from verl.workers.rollout.base import _ROLLOUT_REGISTRY
from verl.workers.rollout.replica import RolloutReplicaRegistry

MERGE_REMEDY = "set actor_rollout_ref.model.lora.merge=True, so that verl sends whole weights"
_VERLS_QUANTIZATIONS = (None, "fp8", "torchao", "ascend")
_load_vllm_replica = RolloutReplicaRegistry._registry["vllm"]


def check_version() -> None:
    """Call this when a rollout is asked for, since verl swallows the errors of an import."""
    if not verl.__version__.startswith("0.9."):
        raise RuntimeError(
            f"verl is {verl.__version__}, but microscale's rollout needs 0.9.x; install verl 0.9.1"
        )


def wants_dither(config: Any, model_config: Any) -> bool:
    """Reads `engine_kwargs.microscale.dither`, which is on by default for a bfloat16 checkpoint."""
    settings = dict((config.engine_kwargs or {}).get("microscale") or {})
    dither = settings.pop("dither", None)
    if settings or not isinstance(dither, bool | None):
        raise ValueError(
            f"engine_kwargs.microscale is {config.engine_kwargs['microscale']}, but takes only "
            "dither=True or dither=False"
        )
    if dither is not None:
        return dither
    # verl's own `hf_config` may have taken the dtype that the trainer loaded the model in.
    path = omega_conf_to_dataclass(model_config).local_hf_config_path
    stored, _ = PreTrainedConfig.get_config_dict(path)
    own = (stored, stored.get("text_config") or {})
    return any(part.get(key) == "bfloat16" for part in own for key in ("dtype", "torch_dtype"))


def gets_adapters(model_config: Any) -> bool:
    """Returns whether verl sends a rollout LoRA adapters alone."""
    has_adapters = model_config.lora_rank or model_config.lora.get("rank")
    return bool(has_adapters) and not model_config.lora.get("merge", False)


def set_server(replica: Any, handle: Any, address: str) -> None:
    replica._server_handle, replica._server_address = handle, address


def _replica() -> type:
    check_version()
    from .server import Replica

    return Replica


def _vllm_replica() -> type:
    class Replica(_load_vllm_replica()):  # type: ignore[misc]
        """verl's own replica, which differs only for a `quantization` that verl would refuse."""

        async def launch_servers(self) -> None:
            uses_qat = (getattr(self.config, "qat", None) or {}).get("enable")
            if self.config.quantization not in _VERLS_QUANTIZATIONS and not uses_qat:
                from .vllm import use_plug_in

                use_plug_in(self)
            await super().launch_servers()

    return Replica


_ROLLOUT_REGISTRY["microscale", "async"] = f"{__name__}.adapter.Adapter"
RolloutReplicaRegistry.register("microscale", _replica)
RolloutReplicaRegistry.register("vllm", _vllm_replica)
