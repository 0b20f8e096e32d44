"""What RoPE scaling means for decoding: the context length, and when the frequencies change."""

import math
from typing import Any


def context_length(config: Any) -> float:
    """max_position_embeddings, or more if RoPE scaling extends it."""
    config = config.get_text_config()
    stated = getattr(config, "max_position_embeddings", None)
    if not stated:
        return math.inf
    lengths = [stated]
    for rope in _parameter_sets(config):
        kind, original = rope.get("rope_type"), rope.get("original_max_position_embeddings")
        if kind in ("llama3", "longrope"):
            # Once these state a longer context, it need not be the factor times the original.
            extends = stated <= (original or stated)
        elif kind == "linear":
            # Gemma 3 scales only its global layers, and states the length after scaling.
            extends = rope is config.rope_parameters
        else:
            extends = kind in ("yarn", "dynamic")
        if extends:
            lengths.append(int((original or stated) * (rope.get("factor") or 1)))
    return max(lengths)


def fixed_length(config: Any) -> float:
    """Beyond this length, LongRoPE's and dynamic NTK's frequencies depend on the sequence's."""
    lengths = [math.inf]
    for rope in _parameter_sets(config):
        if rope.get("rope_type") == "longrope":
            lengths.append(rope["original_max_position_embeddings"])
        elif rope.get("rope_type") == "dynamic":
            lengths.append(config.max_position_embeddings)
    return min(lengths)


def _parameter_sets(config: Any) -> list[dict[str, Any]]:
    """Some models have a set for each type of layer."""
    rope = getattr(config, "rope_parameters", None) or {}
    return [value for value in rope.values() if isinstance(value, dict)] or [rope]
