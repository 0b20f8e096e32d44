"""Task scores from lm-evaluation-harness, run on the engine."""
