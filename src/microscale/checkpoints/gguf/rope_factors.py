"""Llama 3's RoPE scaling, which GGUF stores as a tensor with one divisor for each frequency."""

import math
from typing import Any

import torch
from torch import Tensor

KEY = "rope_freqs.weight"
_NOISE = 1e-5  # Tolerance for the rounding error of factors computed in float32.
_LLAMA3 = {
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}


def head_dim(config: Any) -> int:
    return int(getattr(config, "head_dim", 0) or config.hidden_size // config.num_attention_heads)


def to_tensor(skeleton: Any) -> Tensor | None:
    config = skeleton.config
    if config.rope_parameters["rope_type"] != "llama3":
        return None
    scaled: Tensor = type(skeleton.model.rotary_emb)(config).inv_freq
    return (_frequencies(config) / scaled).float()


def to_parameters(config: Any, factors: Tensor, is_applied: bool, source: str) -> Any:
    """Returns RoPE parameters that reproduce `factors`, preferring those that `config` has."""
    rope, size = config.rope_parameters, head_dim(config)
    can_scale = is_applied and rope["rope_type"] in ("default", "llama3")
    if can_scale and factors.shape == (size // 2,) and (factors.isfinite() & (factors > 0)).all():
        frequencies, factors = _frequencies(config), factors.double()
        base = {"rope_type": "llama3", "rope_theta": rope["rope_theta"], **_LLAMA3}
        published = base | {"factor": round(float(factors.max()), 3)}
        for candidate in (rope, published, base | _fitted_ramp(frequencies, factors)):
            if torch.allclose(_llama3_factors(candidate, frequencies), factors, rtol=1e-4):
                return candidate
    raise ValueError(f"{source} uses a RoPE scaling that microscale cannot map")


def _frequencies(config: Any) -> Tensor:
    size = head_dim(config)
    exponents = torch.arange(0, size, 2, dtype=torch.float64) / size
    return config.rope_parameters["rope_theta"] ** -exponents


def _llama3_factors(rope: dict[str, Any], frequencies: Tensor) -> Tensor:
    if rope["rope_type"] != "llama3":
        return torch.ones_like(frequencies)
    turns = frequencies * rope["original_max_position_embeddings"] / math.tau
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    ramp = ((turns - low) / (high - low)).clamp(0, 1)
    return 1 / (ramp + (1 - ramp) / rope["factor"])


def _fitted_ramp(frequencies: Tensor, factors: Tensor) -> dict[str, float]:
    """Returns Llama 3 RoPE settings fitted to `factors`: 1 / factor is a clamped linear ramp."""
    factor = float(factors.max())
    turns = frequencies * _LLAMA3["original_max_position_embeddings"] / math.tau
    ramp = (1 / factors - 1 / factor) / (1 - 1 / factor)
    inside = (ramp > _NOISE) & (ramp < 1 - _NOISE)
    x, y = turns[inside], ramp[inside]
    low = turns.where(ramp <= _NOISE, 0).max()
    high = turns.where(ramp >= 1 - _NOISE, turns[0]).min()
    if len(x) > 1:
        width = (x[0] - x[-1]) / (y[0] - y[-1])
    elif len(x) == 1:  # One point fixes no slope, so take the widest ramp between its neighbours.
        width = torch.minimum((x[0] - low) / y[0], (high - x[0]) / (1 - y[0]))
    if len(x):
        low = x[-1] - y[-1] * width
        high = low + width
    return {"factor": factor, "low_freq_factor": float(low), "high_freq_factor": float(high)}
