"""DeepEP's `Buffer`, and its Ascend port's, over torch.distributed."""

from .base import Config
from .events import EventOverlap
from .low_latency import LowLatencyCalls
from .normal import NormalCalls

__all__ = ["Buffer", "Config", "EventOverlap"]


class Buffer(LowLatencyCalls, NormalCalls):
    """Memory follows the traffic, so the arguments that size or tune it are ignored.

    Args:
        layout: Of the low-latency calls: "deepep" is padded for each expert, and "ascend" is that
            port's, without gaps and with its MX flags.
        timeout: Seconds to wait for the other ranks.
    """
