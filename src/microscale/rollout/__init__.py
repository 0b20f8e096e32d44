"""Sampling from a quantized copy of a policy during reinforcement learning.

The names in `__all__` are public, and so is `microscale.rollout.trl.GRPOTrainer`.
"""

from .engine import Engine
from .export import ascend_description, quantize_weights
from .metrics import importance_weights, mismatch
from .training import dither, straight_through

__all__ = [
    "Engine",
    "ascend_description",
    "dither",
    "importance_weights",
    "mismatch",
    "quantize_weights",
    "straight_through",
]
