"""Expert parallelism: tokens travel, quantized, to the ranks that hold their experts."""

from .expert_parallel import ExpertParallel

__all__ = ["ExpertParallel"]
