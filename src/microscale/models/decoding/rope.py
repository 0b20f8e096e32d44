"""What RoPE scaling means for decoding: the context length, and when the frequencies change."""

import math
from typing import Any


def context_length(config: Any) -> float:
    """Returns max_position_embeddings, or more if RoPE scaling extends the context."""
    config = config.get_text_config()
    stated = getattr(config, "max_position_embeddings", None)
    if not stated or stated < 0:
        return math.inf
    lengths = [stated]
    for rope in _parameter_sets(config):
        kind, original = rope.get("rope_type"), rope.get("original_max_position_embeddings")
        if kind in ("llama3", "longrope"):
            # If the stated length is already extended, it need not equal factor * original.
            extends = stated <= (original or stated)
        elif kind == "linear":
            # Gemma 3 scales only its global layers, and states the length after scaling.
            extends = rope is config.rope_parameters
        else:
            extends = kind in ("yarn", "dynamic")
        if extends:
            lengths.append(int((original or stated) * (rope.get("factor") or 1)))
    return max(lengths)


def static_rope_length(config: Any) -> float:
    """Returns the sequence length beyond which LongRoPE or dynamic NTK changes its frequencies."""
    lengths = [math.inf]
    for rope in _parameter_sets(config):
        if rope.get("rope_type") == "longrope":
            lengths.append(rope["original_max_position_embeddings"])
        elif rope.get("rope_type") == "dynamic":
            lengths.append(config.max_position_embeddings)
    return min(lengths)


def _parameter_sets(config: Any) -> list[dict[str, Any]]:
    """Lists the model's RoPE parameters. Some models have a set for each type of layer."""
    rope = getattr(config, "rope_parameters", None) or {}
    return [value for value in rope.values() if isinstance(value, dict)] or [rope]
