"""The plug-in that verl imports through its entry point, for `rollout.name=microscale`."""

from verl.workers.rollout.base import _ROLLOUT_REGISTRY
from verl.workers.rollout.replica import RolloutReplicaRegistry


def _replica() -> type:
    from .server import Replica

    return Replica


_ROLLOUT_REGISTRY["microscale", "async"] = f"{__name__}.adapter.Adapter"
RolloutReplicaRegistry.register("microscale", _replica)
