"""From logits to tokens."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

# top_p is mostly reached within this many tokens, which spares sorting the whole vocabulary.
_LIKELY = 1024


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0
    top_k: int | None = None
    top_p: float = 1.0

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < math.inf:
            raise ValueError(
                f"temperature is {self.temperature}, but must be finite and not negative"
            )
        if self.top_k is not None and (not isinstance(self.top_k, int) or self.top_k < 1):
            raise ValueError(f"top_k is {self.top_k!r}, but must be None or an integer from 1 up")
        if not 0 < self.top_p <= 1:
            raise ValueError(f"top_p is {self.top_p}, but must be above 0 and at most 1")

    def __call__(self, logits: Tensor, draws: Tensor | None) -> tuple[list[int], list[float]]:
        """Tokens and their log-probabilities. `draws` has a uniform number for each sampled row."""
        if self.temperature not in (0, 1):
            # Shifted first, so that a tiny temperature overflows only toward minus infinity.
            logits = (logits - logits.amax(-1, keepdim=True)) / max(self.temperature, 1e-30)
        everything = logits.log_softmax(-1)
        ids = _argmax(logits) if draws is None else self._draw(everything.exp(), draws)
        logprobs = everything.gather(-1, ids).flatten().tolist()
        if not all(map(math.isfinite, logprobs)):
            raise ValueError("the model's logits hold a NaN or an infinity; try a wider dtype")
        return ids.flatten().tolist(), logprobs

    def _draw(self, weights: Tensor, draws: Tensor) -> Tensor:
        ids = None
        if self.top_k is not None or self.top_p < 1:
            weights, ids = self._truncate(weights)
        ends = weights.cumsum(-1, dtype=torch.float64)
        place = torch.searchsorted(ends, (1 - draws[:, None]) * ends[:, -1:])  # never a zero weight
        place.clamp_(max=ends.shape[-1] - 1)  # a NaN sends it past the end
        return place if ids is None else ids.gather(-1, place)

    def _truncate(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        """The top_k tokens, and of those the fewest that hold top_p of their probability."""
        size = weights.shape[-1]
        top, ids = weights.topk(min(self.top_k or _LIKELY, size))
        enough = self.top_p * (top if self.top_k else weights).sum(-1, keepdim=True)
        if self.top_k is None and (top.sum(-1, keepdim=True) < enough).any():
            top, ids = weights.sort(descending=True)
        if self.top_p < 1:
            top = top.masked_fill((top.cumsum(-1) - top >= enough) & (enough > 0), 0)
        return top, ids


def _argmax(logits: Tensor) -> Tensor:
    if logits.is_cpu:  # NumPy's is vectorized, and many times as fast
        return torch.from_numpy(logits.numpy().argmax(-1, keepdims=True))
    return logits.argmax(-1, keepdim=True)
