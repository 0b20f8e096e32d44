"""DeepEP's `Buffer`, over torch.distributed's all-to-all.

`dispatch` delivers a token once to each rank that needs it, and `low_latency_dispatch` delivers it
once for each of its experts.
"""

import torch

from ._buffer import Buffer, Config
from .utils import EventHandle, EventOverlap

__all__ = ["Buffer", "Config", "EventHandle", "EventOverlap", "topk_idx_t"]

topk_idx_t = torch.int64
