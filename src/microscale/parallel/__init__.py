"""Expert parallelism: an all-to-all sends quantized tokens to the ranks that hold their experts."""

from .expert_parallel import ExpertParallel

__all__ = ["ExpertParallel"]
