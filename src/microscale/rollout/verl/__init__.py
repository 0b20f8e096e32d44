"""Registers verl's `rollout.name=microscale`. Only this module uses verl's private names."""

from typing import Any

from verl.workers.rollout.base import _ROLLOUT_REGISTRY
from verl.workers.rollout.replica import RolloutReplicaRegistry


def set_server(replica: Any, handle: Any, address: str) -> None:
    replica._server_handle, replica._server_address = handle, address


def _replica() -> type:
    from .server import Replica

    return Replica


_ROLLOUT_REGISTRY["microscale", "async"] = f"{__name__}.adapter.Adapter"
RolloutReplicaRegistry.register("microscale", _replica)
