"""Expert parallelism: tokens travel, quantized, to the ranks that hold their experts."""

from .exchange import ExpertParallel

__all__ = ["ExpertParallel"]
