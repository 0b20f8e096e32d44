"""From logits to tokens."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

# top_p is mostly reached within this many tokens, which spares sorting the whole vocabulary.
_LIKELY = 1024
_GROUP = 128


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
        scaled = logits
        if self.temperature not in (0, 1):
            # Shifted first, so that a tiny temperature overflows only toward minus infinity.
            # The limits keep the divisor within float32.
            divisor = min(max(self.temperature, 1e-30), 1e30)
            scaled = (logits - logits.amax(-1, keepdim=True)) / divisor
        everything = scaled.log_softmax(-1)
        if draws is None or self.top_k == 1:
            ids = _argmax(logits)
        else:
            ids = self._draw(logits, everything.exp(), draws)
        logprobs = everything.gather(-1, ids).flatten().tolist()
        if not all(map(math.isfinite, logprobs)):
            raise ValueError("the model's logits hold a NaN or an infinity; try a wider dtype")
        return ids.flatten().tolist(), logprobs

    def _draw(self, logits: Tensor, weights: Tensor, draws: Tensor) -> Tensor:
        ids = None
        if self.top_k is not None or self.top_p < 1:
            weights, ids = self._truncate(logits, weights)
        # First a group of tokens, and then one of it, which spares a running sum of them all.
        count = weights.shape[-1]
        padded = (
            torch.nn.functional.pad(weights, (0, -count % _GROUP)) if count % _GROUP else weights
        )
        groups = padded.unflatten(1, (-1, _GROUP))
        group, share = _locate(groups.sum(-1), 1 - draws[:, None])
        place, _ = _locate(groups[torch.arange(len(groups)), group[:, 0]], share)
        place = (place + group * _GROUP).clamp_(max=count - 1)
        return place if ids is None else ids.gather(-1, place)

    def _truncate(self, logits: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """The top_k tokens, and of those the fewest that hold top_p of their probability.

        The logits rank them, since a high temperature rounds their probabilities into ties.
        """
        ids = logits.topk(min(self.top_k or _LIKELY, logits.shape[-1])).indices
        top = weights.gather(-1, ids)
        enough = self.top_p * (top if self.top_k else weights).sum(-1, keepdim=True)
        if self.top_k is None and (top.sum(-1, keepdim=True) < enough).any():
            ids = logits.argsort(descending=True)
            top = weights.gather(-1, ids)
        if self.top_p < 1:  # the likeliest token always stays
            top[:, 1:].masked_fill_(top.cumsum(-1)[:, :-1] >= enough, 0)
        return top, ids


def _locate(weights: Tensor, share: Tensor) -> tuple[Tensor, Tensor]:
    """The weight in which `share` of their sum is reached, and at what share of that weight.

    Both shares are above 0 and at most 1, so a weight of zero is never chosen.
    """
    edges = torch.nn.functional.pad(weights.cumsum(-1, dtype=torch.float64), (1, 0))
    goal = share * edges[:, -1:]
    after = torch.searchsorted(edges, goal).clamp_(1, weights.shape[-1])  # a NaN sends it outside
    start, end = edges.gather(-1, after - 1), edges.gather(-1, after)
    return after - 1, (goal - start) / (end - start)


def _argmax(logits: Tensor) -> Tensor:
    if logits.is_cpu:  # NumPy's is vectorized, and many times as fast
        return torch.from_numpy(logits.numpy().argmax(-1, keepdims=True))
    return logits.argmax(-1, keepdim=True)
